"""`DynamicCacheWithRepeat`: a context that is filled once and asked many times."""

from types import FrameType
from typing import Any

from torch import Tensor

from kvcompat.adapters import upstream
from kvcompat.adapters.layer import Layer
from kvcompat.caches.base import Options
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.errors import CacheError
from kvcompat.storage.asked import Asked
from kvcompat.storage.base import Pair, Store


class DynamicCacheWithRepeat(DynamicCache):
    """Ask inside `with cache.temporary():`, or through the `cache_kwargs` of `update`.

    `update_global_past_kv=False` makes the tokens temporary, until `clear_temp_kv_cache()`. With `query_states`, the
    result is repeated to the query's heads; the cache still stores each key-value head once.
    """

    def _new_store(self, window: int | None) -> Store:
        return Asked(window if upstream.BUILDS_LAYERS else None)

    def _update(
        self, store: Any, keys: Tensor, values: Tensor, index: int, options: Options, frame: FrameType | None
    ) -> Pair:
        queries, lasting = options.get("query_states"), options.get("update_global_past_kv", True)
        if queries is not None and (getattr(queries, "ndim", 0) != 4 or queries.shape[1] % keys.shape[1]):
            raise CacheError(
                f"query_states must be (rows, heads, tokens, head_dim), with a multiple of {keys.shape[1]} heads"
            )
        if lasting and store.context is not None:
            raise CacheError("lasting tokens cannot follow temporary ones; call clear_temp_kv_cache() first")
        if not lasting:
            store.check(keys, values)
            store.open()
        keys, values = super()._update(store, keys, values, index, options, frame)
        if queries is None or queries.shape[1] == keys.shape[1]:
            return keys, values
        group = queries.shape[1] // keys.shape[1]
        return keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)

    def _grow(self, store: Store, keys: Tensor, values: Tensor) -> None:
        """Each layer takes the new rows in its own update, after it has set its one-row context aside."""
        if store.rows != 1 or self._foreign_layers() or self._partner is not None:
            super()._grow(store, keys, values)

    def _asked(self) -> list[Asked]:
        stores = (layer.store for layer in self.layers if isinstance(layer, Layer))
        return [store for store in stores if isinstance(store, Asked) and store.context is not None]

    @property
    def temp_key_cache(self) -> list[Tensor]:
        """Each layer's temporary keys; empty when there are none."""
        return [store.question(0) for store in self._asked()]

    @property
    def temp_value_cache(self) -> list[Tensor]:
        return [store.question(1) for store in self._asked()]

    def clear_temp_kv_cache(self) -> None:
        for store in self._asked():
            store.close()
        self._counted = None
        self._history.truncate(self.get_seq_length())
        if not self:
            self.reset()
