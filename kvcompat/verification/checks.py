"""The ways in which `verify` uses a cache. Each takes a trial with a new cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvcompat.attaching.compressed import CompressedCache
from kvcompat.errors import CacheError
from kvcompat.verification.trial import Diverged, NotApplicable, Trial

PROMPT, LONGEST = 12, 20
_BEAMS, _NEW_TOKENS = 3, 4


def _run(trial: Trial, stops: list[int], rows: int = 1, seed: int = 0, pads: int = 0) -> tuple[Tensor, Any]:
    ids, source = trial.subject.tokens(rows, LONGEST, seed), trial.subject.source(rows, seed)
    mask = torch.ones_like(ids)
    mask[-1, :pads] = 0
    for start, stop in zip([0, *stops], stops, strict=False):
        trial.feed(ids[:, :stop], start, source, mask[:, :stop])
    return ids, source


def prefill(trial: Trial) -> None:
    _run(trial, [PROMPT])


def decoding(trial: Trial) -> None:
    _run(trial, list(range(PROMPT, LONGEST - 1)))


def chunks(trial: Trial) -> None:
    _run(trial, [5, 8, 9, 14, LONGEST], rows=2)


def padding(trial: Trial) -> None:
    if trial.subject.encodes:
        raise NotApplicable("the decoder of an encoder-decoder is not padded")
    _run(trial, [PROMPT, PROMPT + 1, PROMPT + 2], rows=2, pads=5)


def rollback(trial: Trial) -> None:
    ids, source = _run(trial, [PROMPT, PROMPT + 1, PROMPT + 2, PROMPT + 3])
    try:
        _method(trial.cache, "crop")(-2)
    except (CacheError, RuntimeError, ValueError, AttributeError, TypeError) as refusal:
        if isinstance(refusal, CacheError) or _is_stock(trial.cache):
            raise NotApplicable(f"the cache refuses: {refusal}") from refusal
        raise
    ids[:, PROMPT + 1 :] = trial.subject.tokens(1, LONGEST - PROMPT - 1, 1)
    for stop in (PROMPT + 2, PROMPT + 3):
        trial.feed(ids[:, :stop], stop - 1, source)


def reset(trial: Trial) -> None:
    for seed, length in enumerate((PROMPT, 5, PROMPT + 2)):
        _run(trial, [length, length + 1], seed=seed)
        _method(trial.cache, "reset")()


def generate(trial: Trial, beams: int = 1) -> None:
    """Each step of `generate` has the right logits, and feeds the model only the tokens that are new."""
    subject, steps = trial.subject, []
    fed: list[int] = []
    if subject.last_position < PROMPT + _NEW_TOKENS:
        raise NotApplicable("the model has too few positions")
    if beams > 1 and isinstance(own := trial.evictions.cache, CompressedCache) and own.budget:
        raise NotApplicable("each beam evicts its own tokens, which the uncached forward pass cannot follow")
    prompt, source = subject.tokens(1, PROMPT, 2), subject.source(1, 2)
    if subject.encodes:
        prompt[:, 0] = subject.model.generation_config.decoder_start_token_id or 0

    def watch(ids: Tensor, scores: Tensor) -> Tensor:
        steps.append((ids.clone(), scores.clone(), sum(fed)))
        trial.expect(ids.shape[1], ids.new_ones(len(ids), ids.shape[1] + 1))
        return scores

    trial.expect(0, torch.ones_like(prompt))
    hook = subject.embeddings.register_forward_pre_hook(
        lambda _, args: fed.append(args[0].shape[1]) if not _is_replay(trial.evictions.cache) else None
    )
    try:
        subject.calls.generate(
            subject.model,
            **subject.inputs(prompt, torch.ones_like(prompt), 0, source),
            **{subject.calls.generate_keyword: trial.cache},
            **_PLAIN_DECODING,
            num_beams=beams,
            logits_processor=[watch],
        )
    finally:
        hook.remove()
    dropped = trial.evictions.dropped
    for trial.step, (ids, scores, total) in enumerate(steps):
        if trial.step and total - steps[trial.step - 1][2] > 1:
            raise Diverged(f"the step fed {total - steps[trial.step - 1][2]} tokens, not 1: the cache is not used")
        trial.evictions.dropped = dropped[: ids.shape[1]]
        right = trial.uncached(ids, torch.ones_like(ids), source)[:, -1].to(scores)
        allowed = scores > -torch.inf  # `generate` may rule tokens out
        if allowed.sum(1).min() > 1:
            trial.compare(scores, right.where(allowed | scores.isnan(), -torch.inf), ids.new_ones(len(ids)))
    trial.check_cache({}, steps[-1][0].shape[1])


def beams(trial: Trial) -> None:
    generate(trial, _BEAMS)


_PLAIN_DECODING = {
    "max_new_tokens": _NEW_TOKENS,
    "min_new_tokens": _NEW_TOKENS,
    "do_sample": False,
    "use_cache": True,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "cache_implementation": None,
    "pad_token_id": 0,
}


def _is_replay(cache: Any) -> bool:
    """kvzip repeats the text through a copy of the cache, while the cache itself is between steps."""
    return isinstance(cache, CompressedCache) and cache.kv_state.context is None


def _is_stock(cache: Any) -> bool:
    return type(cache).__module__.startswith("transformers.")


def _method(cache: Any, name: str) -> Any:
    if not hasattr(cache, name):
        raise NotApplicable(f"the cache has no {name}()")
    return getattr(cache, name)


CHECKS: dict[Callable[[Trial], None], int] = {
    prefill: 1,
    decoding: 1,
    chunks: 2,
    padding: 2,
    generate: 1,
    beams: _BEAMS,
    rollback: 1,
    reset: 1,
}
"""Each check, and how many rows it uses."""
