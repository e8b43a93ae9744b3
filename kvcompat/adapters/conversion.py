"""Two faults of Llama and its kin from 4.38 to 4.40, which would give wrong answers with any cache and no error."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from kvcompat.adapters import callers, release, upstream

COPIES_EVERY_CACHE = release.within("4.38", "4.41")
IGNORES_THE_PREFIX = release.within("4.39", "4.41")
F = TypeVar("F", bound=Callable[..., Any])


class _StandIn(upstream.DynamicCache):  # type: ignore[misc]
    def __getattribute__(self, name: str) -> Any:
        cache = object.__getattribute__(self, "__dict__")["cache"]
        return (lambda: cache) if name == "to_legacy_cache" else getattr(cache, name)


def intercepts(cache: Any) -> bool:
    """The model copies any cache into a new one and returns tuples, so the cache that it was given would stay behind.

    When `from_legacy_cache` asks `len(cache)` for a model, its new cache becomes a stand-in, and the answer must be 0.
    """
    copy = callers.copy_for_a_model()
    if copy is not None:
        copy.__dict__, copy.__class__ = {"cache": cache}, _StandIn
    return copy is not None


def resuming(get_max_length: F) -> F:
    """`generate` counts its first step from 0, and so would feed the cached tokens again. It asks this in between."""

    @wraps(get_max_length)
    def resume(cache: Any, *args: Any, **kwargs: Any) -> Any:
        positions, mask = callers.first_step_of_generate()
        if positions is not None and not positions[0] and cache.get_seq_length():
            positions.add_(0 if mask is None else mask.shape[1] - len(positions)).clamp_(min=cache.get_seq_length())
        return get_max_length(cache, *args, **kwargs)

    return cast(F, resume) if IGNORES_THE_PREFIX else get_max_length
