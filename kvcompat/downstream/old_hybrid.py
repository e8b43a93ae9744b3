"""The cache that `generate` makes for Gemma 2 and its kin as they were written up to 4.52."""

import copy
from typing import Any

from torch import Tensor
from transformers import cache_utils

from kvcompat.caches.static import StaticCache

_Shipped: Any = getattr(cache_utils, "HybridCache", object)


class HybridCache(StaticCache, _Shipped):  # type: ignore[misc]
    """Their sliding layers name a window in each update, and cut the mask to the last tokens that fit in it."""

    def __init__(self, config: Any, rows: int, length: int) -> None:
        config = copy.deepcopy(config)
        config.sliding_window = config.layer_types = None
        super().__init__(config, rows, length)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, cache_kwargs: Any = None) -> Any:
        window = cache_kwargs.pop("sliding_window", None)
        pair = super().update(key_states, value_states, layer_idx, cache_kwargs)
        stop = self.get_seq_length(layer_idx)
        start = max(stop - max(window, key_states.shape[2]), 0) if window else 0
        return tuple(tensor[:, :, start:stop] for tensor in pair)
