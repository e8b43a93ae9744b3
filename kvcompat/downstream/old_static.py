"""The fixed-size caches for a model that builds its own masks, as all did up to 4.52."""

from typing import Any

from torch import Tensor
from transformers import cache_utils

from kvcompat.adapters.plan import Planned
from kvcompat.caches import static
from kvcompat.errors import CacheError

_Shipped: Any = getattr(cache_utils, "HybridCache", object)


class StaticCache(static.StaticCache):
    """Holds every token, since such a mask has a column for each."""

    is_compileable = False  # or `generate` builds the mask

    def _follow(self, plan: list[Planned]) -> None:
        super()._follow(without_windows(plan))


class HybridCache(StaticCache, _Shipped):  # type: ignore[misc]
    """The sliding layers of Gemma 2 and its kin name a window in each update, and cut the mask to its tokens."""

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, cache_kwargs: Any = None) -> Any:
        options = dict(cache_kwargs or {})
        window = options.pop("sliding_window", None)
        seen, new = self.get_seq_length(layer_idx), key_states.shape[2]
        if window and new > 1 and seen and seen + new > window:
            raise CacheError(
                "this model builds a wrong mask for several tokens that follow others past its sliding window; "
                "feed them one at a time"
            )
        pair = super().update(key_states, value_states, layer_idx, options)
        start = max(seen + new - max(window, new), 0) if window else 0
        return tuple(tensor[:, :, start : seen + new] for tensor in pair)


class SlidingWindowCache(static.StaticCache):
    """Makes a `StaticCache`. A model that took the result for this class would leave the window out of its mask."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return static.StaticCache(*args, **kwargs) if cls is SlidingWindowCache else super().__new__(cls)


def without_windows(plan: Any) -> list[Planned]:
    return [planned._replace(window=None) for planned in plan]


def become(cache: Any, cls: Any, *args: Any, **kwargs: Any) -> None:
    """Turn an empty cache, which its owner goes on holding, into `cls(*args, **kwargs)`."""
    made = cls(*args, **kwargs)
    cache.__class__, cache.__dict__ = cls, vars(made)
