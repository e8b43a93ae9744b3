"""`Oracle`: the logits that a lossless cache must give, and the tools with which those of lossy caches extend it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from kvcompat.adapters import attention, masks, models
from kvcompat.adapters.attention import Attention
from kvcompat.attaching.backend import ConfigProxy
from kvcompat.attaching.training import replaced
from kvcompat.verification.steps import NotApplicable, Step
from kvcompat.verification.subject import Source, Subject

NAME = "kvcompat-oracle"

Edit = Callable[[nn.Module, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
"""Gets an attention module, its keys, its values and its additive mask, and returns the three to use in their place."""


class Oracle:
    """The uncached forward pass."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def before_step(self) -> None:
        """Called while the cache is between two steps."""

    def after_step(self, step: Step) -> list[Step]:
        """The step as `logits` needs it: perhaps in several parts, and with what the cache gave its queries."""
        return [step]

    def logits(self, steps: list[Step], source: Source) -> list[Tensor]:
        """The right logits for each of the `steps` that has some. One pass serves all the steps of one text."""
        waiting = [(step, step.logits.shape[1]) for step in steps if step.logits is not None]
        results: list[Tensor] = []
        while waiting:
            last, text = waiting[-1][0], [waiting.pop()]
            # Past `stable_positions`, a token's logits depend on the length of the text.
            while waiting and last.stop <= self.subject.stable_positions and _starts(waiting[-1][0], last):
                text.append(waiting.pop())
            first = min(step.stop - count for step, count in text)
            whole = self.uncached(last, steps, source, last.stop - first)
            results += [whole[:, step.stop - count - first : step.stop - first] for step, count in text]
        return results[::-1]

    def uncached(self, last: Step, steps: list[Step], source: Source, count: int) -> Tensor:
        """The logits of the final `count` columns of the text of `last`, which is one of the `steps`."""
        return self.subject.uncached(last.ids, last.mask, source, count)


def _starts(earlier: Step, later: Step) -> bool:
    return torch.equal(earlier.ids, later.ids[:, : earlier.stop])


class _OracleConfig(ConfigProxy):
    _attn_implementation = NAME
    edit: Edit


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: object
) -> Attention:
    config, (rows, heads, tokens, _), slots = vars(module)["config"], query.shape, key.shape[2]
    if attention_mask is None:
        attention_mask = torch.ones(tokens, slots, dtype=torch.bool, device=query.device).tril(slots - tokens)
    mask = masks.bias_of(attention_mask[..., :slots], query.dtype).expand(rows, heads, tokens, slots)
    own = attention.OwnAttention.of(type(module), models.implementation(config.real)).function
    return own(module, query, *config.edit(module, key, value, mask), **kwargs)


@contextmanager
def edited(modules: list[nn.Module], edit: Edit) -> Iterator[None]:
    """A block in which these attention modules run the model's own attention on what `edit` returns."""
    with ExitStack() as stack:
        for module in modules:
            own = vars(module)["config"]
            config = _OracleConfig(own.real if isinstance(own, ConfigProxy) else own, type(module))
            if (name := models.implementation(config.real)) not in ("sdpa", "eager"):
                raise NotApplicable(f"tokens cannot be hidden from {name}; verify with attn_implementation='sdpa'")
            attention.register(NAME, _attention)
            vars(config)["edit"] = edit
            stack.enter_context(replaced(module, "config", config))
        yield


def hiding(mask: Tensor, hidden: Tensor) -> Tensor:
    return mask.masked_fill(hidden.to(mask.device), masks.lowest(mask.dtype))
