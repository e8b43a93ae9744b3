"""The named methods: a scorer, what it needs to be shown, and the allocation that its paper uses."""

from typing import NamedTuple

from kvcompat.compression.evidence import Scorer
from kvcompat.compression.scorers import h2o, keydiff, knorm, kvzip, pyramidkv, snapkv, streaming, tova
from kvcompat.errors import CacheError


class Method(NamedTuple):
    score: Scorer
    allocation: str = "uniform"
    queries: int | None = 0
    """How many of the latest queries the scorer needs; None for all since the last eviction."""
    window: int = streaming.SINKS
    """A prompt no longer than this is kept whole."""
    tally: Scorer | None = None
    """Brings `Evidence.earlier` up to date. Its result is stored for the next eviction."""
    repeats: bool = False
    """Whether new tokens get their `Evidence.earlier` from a repetition of the text."""
    refits: bool = False
    """Whether the repetition's queries are used to refit what is kept, and the heads' scores are weighted together."""
    pooled: bool = False
    """Whether the scores are a mean over the layer's heads, and so the same for each."""


METHODS = {
    "matching": Method(kvzip.score, "shared", repeats=True, refits=True),
    "kvzip": Method(kvzip.score, "shared", repeats=True),
    "streaming": Method(streaming.score),
    "snapkv": Method(snapkv.score, queries=snapkv.WINDOW, window=snapkv.WINDOW),
    "pyramidkv": Method(pyramidkv.score, pyramidkv.ALLOCATION, pyramidkv.WINDOW, pyramidkv.WINDOW),
    "h2o": Method(h2o.score, queries=None, tally=h2o.tally),
    "tova": Method(tova.score, queries=1, pooled=True),
    "knorm": Method(knorm.score),
    "keydiff": Method(keydiff.score),
}


def find(method: str | Scorer) -> Method:
    if callable(method):
        return Method(method, queries=snapkv.WINDOW)
    if not isinstance(method, str) or method not in METHODS:
        raise CacheError(f"unknown method {method!r}; use one of {', '.join(METHODS)}, or a function")
    return METHODS[method]
