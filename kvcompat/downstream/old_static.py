"""The fixed-size caches for a model that builds its own masks, as all did up to 4.52."""

from typing import Any

from torch import Tensor
from transformers import cache_utils

from kvcompat.adapters.plan import Planned
from kvcompat.adapters.widths import cut_width
from kvcompat.caches import static

_Shipped: Any = getattr(cache_utils, "HybridCache", object)


class StaticCache(static.StaticCache):
    """Holds every token, since such a mask has a column for each."""

    is_compileable = False  # or `generate` builds the mask

    def planned_layers(self, config: Any, length: int) -> list[Planned]:
        return without_windows(super().planned_layers(config, length))


class HybridCache(StaticCache, _Shipped):  # type: ignore[misc]
    """The sliding layers of Gemma 2 and its kin name a window in each update, and cut the mask to its tokens."""

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, cache_kwargs: Any = None) -> Any:  # type: ignore[override]
        options = dict(cache_kwargs or {})
        window = options.pop("sliding_window", None)
        seen, new = self.get_seq_length(layer_idx), key_states.shape[2]
        start = max(seen + new - cut_width(window, seen, new), 0) if window else 0
        pair = super().update(key_states, value_states, layer_idx, options)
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
