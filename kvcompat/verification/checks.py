"""The ways in which `verify` uses a cache. Each takes a trial with a new cache."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvcompat.adapters.upstream import StockCache
from kvcompat.caches.base import Cache
from kvcompat.caches.rolling import RollingCache
from kvcompat.errors import CacheError
from kvcompat.verification.sizes import ROWS
from kvcompat.verification.steps import Diverged, NotApplicable
from kvcompat.verification.subject import Source, decoder_cache
from kvcompat.verification.trial import Trial

NOT_REUSED = "nothing was reused"
"""How a check's detail begins if it was right, but `generate` computed again what the cache held."""


def _run(trial: Trial, stops: list[int], rows: int = 1, seed: int = 0, pads: int = 0) -> tuple[Tensor, Source]:
    ids, source = trial.subject.tokens(rows, stops[-1], seed), trial.subject.source(rows, seed)
    mask = torch.ones_like(ids)
    mask[-1, :pads] = 0
    for start, stop in zip([0, *stops], stops, strict=False):
        trial.feed(ids[:, :stop], start, source, mask[:, :stop])
    return ids, source


def prefill(trial: Trial) -> None:
    _run(trial, [trial.sizes.prompt])


def decoding(trial: Trial) -> None:
    _run(trial, [trial.sizes.prompt + step for step in range(trial.sizes.steps)])


def chunks(trial: Trial) -> None:
    _run(trial, [trial.sizes.prompt + offset for offset in (-7, -4, -3, 2, 8)], rows=2)


def padding(trial: Trial) -> None:
    _require_padding(trial)
    _run(trial, [trial.sizes.prompt + step for step in range(3)], rows=2, pads=5)


def rollback(trial: Trial) -> None:
    prompt, own = trial.sizes.prompt, decoder_cache(trial.cache)
    if isinstance(own, RollingCache):  # which refuses once its window has moved on
        prompt = max(min(prompt, own.window - 3), 1)
    ids, source = _run(trial, [prompt + step for step in range(4)])
    try:
        _method(trial.cache, "crop")(-2)
    except (CacheError, RuntimeError, ValueError, AttributeError, TypeError) as refusal:
        if isinstance(refusal, CacheError) or type(trial.cache).__module__.startswith("transformers."):
            raise NotApplicable(f"the cache refuses: {refusal}") from refusal
        raise
    ids[:, -2:] = trial.subject.tokens(1, 2, 1)
    for stop in (prompt + 2, prompt + 3):
        trial.feed(ids[:, :stop], stop - 1, source)


def reset(trial: Trial) -> None:
    for seed, length in enumerate((trial.sizes.prompt, 5, trial.sizes.prompt + 2)):
        _run(trial, [length, length + 1], seed=seed)
        _method(trial.cache, "reset")()


def generate(trial: Trial) -> None:
    """One prompt under a hook, which counts the tokens fed, and makes an attached model skip no work."""
    subject, length, fed = trial.subject, trial.sizes.prompt, []

    def count(module: object, args: tuple[Tensor, ...]) -> None:
        own = decoder_cache(trial.cache)
        context = own.kv_state.context if isinstance(own, Cache) else None
        # A scorer may repeat the text through a copy of the cache, while the cache itself is between steps.
        is_scoring = isinstance(own, Cache) and own.kv_policy.acts_on_prompt and context is None
        if not (is_scoring or (context and context.captured)):  # a capture repeats a step, and adds no token
            fed.append((trial.step, args[0].shape[1]))

    with subject.embeddings.register_forward_pre_hook(count):
        trial.generate(subject.tokens(1, length, 2), subject.source(1, 2))
    for step in range(1, trial.step):
        if (total := sum(tokens for number, tokens in fed if number == step)) > 1:
            raise Diverged(f"the step fed {total} tokens, not 1: the cache is not used", step)


def beams(trial: Trial) -> None:
    trial.generate(trial.subject.tokens(1, trial.sizes.shared, 2), trial.subject.source(1, 2), beams=ROWS)


def batch(trial: Trial) -> None:
    """Prompts of very different lengths, which an attached model computes apart."""
    _require_padding(trial)
    short = max(trial.sizes.prompt - trial.sizes.padding, 7)
    lengths = short + trial.sizes.padding, short
    _generate_padded(trial, [trial.subject.tokens(1, length, length)[0] for length in lengths])


def reuse(trial: Trial) -> None:
    """Two questions about one document, and then a further turn, with no `reset()` between them."""
    _require_reuse(trial)
    subject, reused = trial.subject, []
    if subject.encodes and subject.model.main_input_name != "input_ids":
        raise NotApplicable("a speech model's own generate does not take these prompts")
    text = document = subject.tokens(1, trial.sizes.prompt, 3)
    for seed, is_turn in enumerate((False, False, True)):
        prompt = torch.cat([text if is_turn else document, subject.tokens(1, 2, seed + 4)], 1)
        text = trial.generate(prompt, subject.source(1, seed))
        reused.append(trial.last_reuse.reused if trial.last_reuse else 0)
    _report_reuse(trial, reused[1:])


def shared(trial: Trial) -> None:
    """A left-padded batch of questions about one document: on a cache that holds the document, and on an empty one."""
    _require_reuse(trial)
    _require_padding(trial)
    document, first_word = _run(trial, [trial.sizes.shared])[0][0], trial.subject.tokens(1, 1, 4)[0]
    rest = (trial.subject.tokens(1, 2 * row + 1, row + 5)[0] for row in range(ROWS))
    prompts = [torch.cat([document, first_word, each]) for each in rest]
    _generate_padded(trial, prompts)
    _report_reuse(trial, [trial.last_reuse.reused if trial.last_reuse else 0])
    if trial.sizes.shared > trial.sizes.prompt or (trial.last_reuse and trial.last_reuse.reused):
        trial.cache.reset()
        _generate_padded(trial, prompts)


def _generate_padded(trial: Trial, prompts: list[Tensor]) -> None:
    ids = pad_sequence([each.flip(0) for each in prompts], batch_first=True).flip(1)
    trial.generate(ids, {}, (ids != 0).long())


def _report_reuse(trial: Trial, reused: list[int]) -> None:
    trial.detail = f"reused {' and '.join(map(str, reused))} tokens"
    if not any(reused):
        trial.detail = f"{NOT_REUSED}: {trial.last_reuse.reason}" if trial.last_reuse else NOT_REUSED


def _require_padding(trial: Trial) -> None:
    if trial.subject.encodes:
        raise NotApplicable("the decoder of an encoder-decoder is not padded")


def _require_reuse(trial: Trial) -> None:
    if not trial.subject.is_attached:
        raise NotApplicable("the model is not attached")
    if not isinstance(trial.cache, Cache) or decoder_cache(trial.cache).has_own_update:
        raise NotApplicable("attach does not cut a cache that has an update of its own")


def _method(cache: StockCache, name: str) -> Callable[..., object]:
    if not hasattr(cache, name):
        raise NotApplicable(f"the cache has no {name}()")
    method: Callable[..., object] = getattr(cache, name)
    return method


CHECKS: dict[Callable[[Trial], None], int] = {
    prefill: 1,
    decoding: 1,
    chunks: 2,
    padding: 2,
    generate: 1,
    beams: ROWS,
    batch: 2,
    rollback: 1,
    reset: 1,
    reuse: 1,
    shared: ROWS,
}
"""Each check, and how many rows it uses."""
