"""`verify`: run every check, each on a new cache."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from kvcompat.adapters import loading, release, upstream
from kvcompat.caches.base import Cache
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.caches.encoder_decoder import EncoderDecoderCache
from kvcompat.errors import CacheError
from kvcompat.verification.checks import CHECKS
from kvcompat.verification.report import Check, Report
from kvcompat.verification.trial import Diverged, NotApplicable, PastLastPosition, Subject, Trial

TOLERANCES = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
QUANTISED_TOLERANCES = {8: 1e-1, 4: 6e-1, 2: 1.2}


def verify(
    model: Any = None, cache_factory: Callable[..., Any] = DynamicCache, *, tolerance: float | None = None
) -> Report:
    """Compare the logits of `model`, by default a tiny built-in one, with and without the caches of `cache_factory`.

    The factory is called once for each check; if it has a parameter `rows`, that gets the check's batch size.
    """
    model = loading.tiny_model() if model is None else model
    if not hasattr(model, "config") or not callable(cache_factory) or isinstance(cache_factory, upstream.Cache):
        raise CacheError("verify takes a transformers model, and a class or function that makes a new cache")
    asks_rows = "rows" in inspect.signature(cache_factory).parameters

    def make(rows: int) -> Any:
        cache = cache_factory(rows=rows) if asks_rows else cache_factory()
        if subject_encodes and not isinstance(cache, upstream.EncoderDecoderCache):
            if isinstance(cache, Cache):
                return EncoderDecoderCache(cache, DynamicCache())
            return upstream.EncoderDecoderCache(cache, upstream.DynamicCache())
        return cache

    subject_encodes = getattr(model.config, "is_encoder_decoder", False)
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            first = make(1)
            subject = Subject(model.eval(), _tolerance(model, first) if tolerance is None else tolerance)
            checks = [_outcome(check, Trial(subject, make(rows))) for check, rows in CHECKS.items()]
    finally:
        for module, mode in modes:
            module.training = mode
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


def _tolerance(model: Any, cache: Any) -> float:
    kind = model.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype
    cache = getattr(cache, "self_attention_cache", cache)
    bits = getattr(cache, "nbits", None) or getattr(cache, "bits", None)
    return max(TOLERANCES[dtype], QUANTISED_TOLERANCES.get(bits or 0, 0))


def _outcome(check: Callable[[Trial], None], trial: Trial) -> Check:
    name = check.__name__
    try:
        check(trial)
    except PastLastPosition:
        detail = (
            f"stopped at step {trial.step}, which runs past the last position, {trial.subject.last_position - 1:.0f}"
        )
        return Check(name, "pass" if trial.step else "skip", trial.error, detail=detail)
    except NotApplicable as reason:
        return Check(name, "skip", detail=str(reason))
    except Diverged as reason:
        return Check(name, "FAIL", min(trial.error, 1e9), trial.step, str(reason))
    except CacheError as refusal:
        return Check(name, "refused", None, trial.step, str(refusal))
    except Exception as error:  # a broken cache raises anything, and that is a result
        return Check(name, "FAIL", None, trial.step, f"{type(error).__name__}: {str(error)[:300]}")
    return Check(name, "pass", trial.error)
