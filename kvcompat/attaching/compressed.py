"""`CompressedCache`. It is here, and not in `caches/` with its policy, because it attaches its model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from kvcompat.adapters import plan
from kvcompat.adapters.layer import Layer
from kvcompat.adapters.upstream import Model, Tokenizer
from kvcompat.attaching import models
from kvcompat.attaching.attachment import AttachedModel
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.caches.eviction import EvictionPolicy
from kvcompat.caches.quantized import Bits
from kvcompat.compression.evidence import Scorer
from kvcompat.compression.scorers.kvzip import Prompts
from kvcompat.errors import CacheError
from kvcompat.kernels.reference import joined


def _attach_if_fit(model: nn.Module) -> Model:
    """Attach `model` and return the transformers model in it. One that cannot be compressed is left as it was."""
    was_attached, root = models.is_attached(model), models.outermost(models.attach(model))[0]
    error = AttachedModel.of(root, inspect=False).backend_error
    if plan.cuts_its_masks(root.config):
        error = "needs masks that cover every token, which this model builds from transformers 4.53"
    if error and not was_attached:
        models.detach(model)
    if error:
        raise CacheError(f"CompressedCache {error}")
    return root


class CompressedCache(DynamicCache):
    """Keeps the tokens that a method scores highest, and frees the others. Give one of `ratio`, `keep` and `budget`.

    Args:
        model: the model, which this attaches.
        method: "matching", which also refits the values that stay; "kvzip", "streaming", "snapkv", "pyramidkv", "h2o",
            "tova", "knorm" or "keydiff", which leave them as they are; or a function from `Evidence` to scores.
        keep: the share of the prompt that stays, in (0, 1].
        budget: the tokens that a head may hold on average, within a long prompt, while decoding and over turns.
        bits: also quantise what is kept, to 8, 4, 3 or 2 bits, or to a pair of those for keys and values.
        tokenizer: lets matching and kvzip ask the model in words to repeat the text.
        allocation: "uniform", "pyramid" or "shared"; by default that of the method's paper.
        ratio: how many times smaller than in bfloat16 the prompt becomes. It sets the share, and by default the bits.

    Example:
        model.generate(**prompt, past_key_values=kvcompat.CompressedCache(model, ratio=20, tokenizer=tokenizer))
    """

    policy_class = EvictionPolicy
    kv_policy: EvictionPolicy

    def __init__(
        self,
        model: nn.Module,
        method: str | Scorer = "matching",
        keep: float | None = None,
        budget: int | None = None,
        bits: Bits | None = None,
        tokenizer: Tokenizer | None = None,
        allocation: str | None = None,
        ratio: float | None = None,
    ) -> None:
        prompts, method = list(Prompts.of(tokenizer)), "None" if method is None else method
        policy = EvictionPolicy(
            method=method, keep=keep, budget=budget, ratio=ratio, bits=bits, allocation=allocation, prompts=prompts
        )
        self.kv_configure(policy, plan.plan(_attach_if_fit(model).config))

    @property
    def method(self) -> str | Scorer | None:
        """The method's name, or the scorer. None if that was a function and the cache has been saved since."""
        return self.kv_policy.method

    @property
    def keep(self) -> float | None:
        """The share of the prompt that stays."""
        return self.kv_policy.keep

    @property
    def budget(self) -> int | None:
        """The tokens that a head may hold on average."""
        return self.kv_policy.budget

    @property
    def ratio(self) -> float | None:
        """How many times smaller than in bfloat16 the prompt becomes."""
        return self.kv_policy.ratio

    @property
    def bits(self) -> Bits | None:
        """The bits of what is kept, if it is quantised."""
        return self.kv_policy.bits

    @property
    def allocation(self) -> str | None:
        """How the tokens that stay are divided among layers and heads."""
        return self.kv_policy.allocation

    def kept_positions(self, layer: int) -> Tensor:
        """(rows, kv_heads, slots): the position in the text of each token that the layer holds; -1 in empty slots."""
        state = self.kv_state
        held = state.layers[state.checked_index(layer)] if layer < len(state.layers) or state.planned else None
        if not isinstance(held, Layer) or not held.store.rows:
            return torch.zeros(0, 0, 0, dtype=torch.long)
        return joined(held.store.segmented(), held.store.seen).columns

    @contextmanager
    def prompt(self) -> Iterator["CompressedCache"]:
        """A block in which forward passes are chunks of one prompt, which is compressed at its end.

        Example:
            with cache.prompt():
                for chunk in ids.split(512, dim=1):
                    model(chunk, past_key_values=cache)
        """
        state = self.kv_state
        state.open_prompt = put_off = []  # type: ignore[var-annotated]
        try:
            yield self
        finally:
            state.open_prompt = None
        with state.lock:
            for compress in put_off:
                compress()
