"""`verify`: run every check, each on a new cache."""

import inspect
import warnings
from collections.abc import Callable

import torch

from kvcompat.adapters import loading, release, upstream
from kvcompat.adapters.arguments import whole_number
from kvcompat.adapters.upstream import Model, StockCache
from kvcompat.caches.base import Cache
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.caches.encoder_decoder import EncoderDecoderCache
from kvcompat.errors import CacheError
from kvcompat.verification.checks import CHECKS, decoding
from kvcompat.verification.held_oracle import held_oracle
from kvcompat.verification.report import Check, Report
from kvcompat.verification.sizes import AFTER_PROMPT, MAX_TOKENS, PROMPT, Sizes
from kvcompat.verification.steps import Diverged, NotApplicable, PastLastPosition
from kvcompat.verification.subject import Subject, decoder_cache
from kvcompat.verification.trial import Trial

TOLERANCES = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def verify(
    model: Model | None = None,
    cache_factory: Callable[..., StockCache] = DynamicCache,
    *,
    tolerance: float | None = None,
    max_tokens: int = MAX_TOKENS,
) -> Report:
    """Use a cache in a model in many ways, and compare the logits of each step with those that it must give.

    The texts are long enough for the cache to quantise or evict. The report is true if no check failed.

    Args:
        model: a transformers model; by default a tiny built-in one. Attach it first to check reuse too.
        cache_factory: a class or function that makes a new cache. It is called for each check; if it has a
            parameter `rows`, that gets the check's batch size.
        tolerance: the largest distance between two vectors of logits, relative to their spread. By default 0.001 in
            float32, 0.02 in float16 and 0.1 in bfloat16.
        max_tokens: no text is longer. The report has a note if the cache begins to lose tokens only later.

    Example:
        report = kvcompat.verify(model, lambda: kvcompat.QuantizedCache(4, config=model.config))
        assert report, str(report)
    """
    model = loading.tiny_model() if model is None else model
    if not hasattr(model, "config") or not callable(cache_factory) or isinstance(cache_factory, upstream.Cache):
        raise CacheError(
            "verify takes a transformers model, and a class or function that makes a new cache; for the built-in "
            "model, call verify(cache_factory=MyCache)"
        )
    max_tokens = whole_number(max_tokens, "max_tokens", PROMPT + AFTER_PROMPT)
    asks_rows = "rows" in inspect.signature(cache_factory).parameters

    def make(rows: int) -> StockCache:
        return _for_model(model, cache_factory(rows=rows) if asks_rows else cache_factory())

    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            first = make(1)  # which may attach the model
            subject = Subject(model.eval(), _tolerance(model) if tolerance is None else tolerance)
            sizes = Sizes.of(subject, decoder_cache(first), max_tokens)
            checks = [_outcome(each.__name__, each, Trial(subject, make(rows), sizes)) for each, rows in CHECKS.items()]
            if held_oracle(subject, decoder_cache(first)):  # it relies on a plain cache being right in this model
                plain = _for_model(model, DynamicCache(config=model.config))
                checks.append(_outcome("baseline", decoding, Trial(subject, plain, sizes._replace(steps=3))))
    finally:
        for module, mode in modes:
            module.training = mode
    if sizes.shortfall:
        checks.append(Check("length", "note", detail=sizes.shortfall))
    if subject.last_position < torch.inf:
        detail = (
            f"the model has {subject.last_position:.0f} absolute positions; past the last one, cached and uncached "
            "part ways, and no cache can help"
        )
        checks.append(Check("positions", "note", detail=detail))
    dtype = str(model.dtype).removeprefix("torch.")
    name = getattr(model, "name_or_path", None) or type(model).__name__
    return Report(
        name, type(first).__name__, release.INSTALLED, str(model.device), dtype, subject.tolerance, tuple(checks)
    )


def _for_model(model: Model, cache: StockCache) -> StockCache:
    if not getattr(model.config, "is_encoder_decoder", False) or isinstance(cache, upstream.EncoderDecoderCache):
        return cache
    if isinstance(cache, Cache):
        return EncoderDecoderCache(cache, DynamicCache())
    return upstream.EncoderDecoderCache(cache, upstream.DynamicCache())


def _tolerance(model: Model) -> float:
    kind = model.device.type
    return TOLERANCES[torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype]


def _outcome(name: str, check: Callable[[Trial], None], trial: Trial) -> Check:
    try:
        try:
            check(trial)
        finally:  # a wrong step comes before whatever stopped a later one
            trial.compare()
    except PastLastPosition:
        detail = (
            f"stopped at step {trial.step}, which runs past the last position, {trial.subject.last_position - 1:.0f}"
        )
        return Check(name, "pass" if trial.step else "skip", trial.error, detail=detail)
    except NotApplicable as reason:
        return Check(name, "skip", detail=str(reason))
    except Diverged as reason:
        step = trial.step if reason.step is None else reason.step
        return Check(name, "FAIL", min(trial.error, 1e9), step, str(reason))
    except CacheError as refusal:
        return Check(name, "refused", None, trial.step, str(refusal))
    except Exception as error:  # a broken cache raises anything, and that is a result
        return Check(name, "FAIL", None, trial.step, f"{type(error).__name__}: {str(error)[:300]}")
    return Check(name, "pass", trial.error, detail=trial.detail)
