"""How long the texts of the checks are: long enough for the cache to drop, quantise and share tokens."""

from typing import NamedTuple

from kvcompat.adapters import plan
from kvcompat.adapters.upstream import Config, StockCache
from kvcompat.attaching.compressed import CompressedCache
from kvcompat.attaching.prefill import pass_cost
from kvcompat.caches.base import Cache
from kvcompat.caches.quantized import QuantizedCache
from kvcompat.caches.rolling import RollingCache
from kvcompat.storage.layer import WORTH_SHARING
from kvcompat.verification.subject import Subject, is_static

PROMPT, AFTER_PROMPT = 12, 12
"""The shortest prompt, and the most tokens that a check other than `decoding` adds to its prompt."""
MAX_TOKENS = 2048
ROWS = 3
"""The rows, or beams, that share a text."""
_MARGIN = 6
"""How far a prompt goes past a threshold, so that a row with some padding passes it too."""
_REFITTED = 24
"""Refitted values can be judged only in heads that keep several tokens."""


class Sizes(NamedTuple):
    prompt: int
    steps: int
    """How many tokens `decoding` feeds one by one."""
    shared: int
    """A text that is long enough for `ROWS` rows to read one copy of it."""
    padding: int
    """So much padding, in one row of two, that the rows are computed apart."""
    shortfall: str | None
    """Which of the cache's thresholds the texts do not reach, in words."""

    @classmethod
    def of(cls, subject: Subject, cache: StockCache, max_tokens: int) -> "Sizes":
        """`cache` is the decoder's."""
        config = subject.model.config
        capacity = getattr(cache, "max_cache_len", None) if is_static(cache) else vars(cache).get("max_cache_len")
        limits = {
            "max_tokens": max_tokens,
            "the model's positions": min(plan.last_position(config), subject.stable_positions),
            "max_cache_len": capacity if isinstance(capacity, int) and capacity > 0 else max_tokens,
        }
        limit = int(min(limits.values()))
        longest = max(limit - AFTER_PROMPT, PROMPT)
        edge, period = _thresholds(cache)
        edges = {"the cache keeps every token as it is": edge, "the model's sliding layers see all": _window(config)}
        prompt = max([PROMPT, *(each + _MARGIN for each in edges.values() if each + _MARGIN <= longest)])
        if isinstance(cache, RollingCache) and edge + _MARGIN <= longest and not _makes_masks(subject):
            prompt = max(edge - cache.sinks - AFTER_PROMPT, PROMPT)  # only single tokens may pass the window
            period = edge - prompt + _MARGIN
        missed = next((what for what, each in edges.items() if each + _MARGIN > longest), None)
        cause = min(limits, key=limits.__getitem__)
        shortfall = missed and f"{missed} up to {edges[missed]} tokens, and {cause} keeps the texts from passing that"
        shares = subject.is_attached and isinstance(cache, Cache) and cache.kv_policy.lossless
        shared = max(min(WORTH_SHARING // (ROWS - 1), longest), prompt) if shares else prompt
        padding = min(2 * pass_cost(subject.model.device) + 1, longest - 7) if shares else 5
        return cls(prompt, max(min(period + 2, limit - prompt), 7), shared, padding, shortfall)


def capacity_for(config: Config) -> int:
    """A `max_cache_len` that holds the texts of a lossless cache."""
    needed = _window(config) + _MARGIN + AFTER_PROMPT
    return max(needed if needed <= MAX_TOKENS else 0, PROMPT + AFTER_PROMPT)


def _window(config: Config) -> int:
    if not plan.has_local_attention(config):
        return 0
    sizes = (plan.setting(config, name) for name in ("sliding_window", "attention_chunk_size", "window_size"))
    return next((each for each in sizes if isinstance(each, int)), 0)


def _makes_masks(subject: Subject) -> bool:
    return subject.is_attached and bool(subject.attentions)


def _thresholds(cache: StockCache) -> tuple[int, int]:
    """The longest text that the cache keeps as it is, and the steps after a longer one until it acts again."""
    if isinstance(cache, QuantizedCache):
        return cache.residual_length + cache.q_group_size, cache.q_group_size
    if isinstance(cache, CompressedCache):
        method, budget = cache.kv_policy.scoring, cache.budget or 0
        return max(budget, method.window, _REFITTED * method.refits), budget // 8 + 1
    if isinstance(cache, RollingCache):
        return cache.window, 0
    return 0, 0
