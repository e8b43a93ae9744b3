"""`DynamicCacheWithRepeat`: a context that is filled once and asked many times."""

from dataclasses import dataclass

from torch import Tensor

from kvcompat.adapters.upstream import Inputs
from kvcompat.caches.dynamic import DynamicCache
from kvcompat.caches.policy import Policy
from kvcompat.caches.state import CacheState
from kvcompat.errors import CacheError
from kvcompat.storage.layer import LayerStore
from kvcompat.storage.tensors import Pair, Rows


@dataclass(frozen=True, kw_only=True)
class RepeatPolicy(Policy):
    """MInference's protocol. A layer sets its one-row context aside before it takes the rows of the questions."""

    grows_by_layer = True

    def update(
        self, state: CacheState, store: LayerStore, keys: Tensor, values: Tensor, index: int, options: Inputs
    ) -> Pair:
        queries, is_lasting = options.get("query_states"), options.get("update_global_past_kv", True)
        if queries is not None and (getattr(queries, "ndim", 0) != 4 or queries.shape[1] % keys.shape[1]):
            raise CacheError(
                f"query_states must be (rows, heads, tokens, head_dim), with a multiple of {keys.shape[1]} heads"
            )
        if is_lasting and store.lasting is not None:
            raise CacheError("lasting tokens cannot follow temporary ones; call clear_temp_kv_cache() first")
        if not is_lasting and store.lasting is None:
            store.check(keys, values)
            store.lasting = store.fork()
        if store.tail.rows == 1 and len(keys) > 1:
            store.plan_select(Rows.repeated(1, len(keys)))()
        keys, values = super().update(state, store, keys, values, index, options)
        if queries is None or queries.shape[1] == keys.shape[1]:
            return keys, values
        group = queries.shape[1] // keys.shape[1]
        return keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)


class DynamicCacheWithRepeat(DynamicCache):
    """A `DynamicCache` for a context that is asked many questions. It takes the same arguments.

    Ask through an attached model, inside `with cache.temporary():`, or through the `cache_kwargs` of `update`. There
    `update_global_past_kv=False` makes the tokens temporary, and with `query_states` the result is repeated to the
    query's heads.

    Example:
        with cache.temporary():
            model.generate(**context_and_question, past_key_values=cache)
    """

    policy_class = RepeatPolicy
    kv_policy = RepeatPolicy()

    def _temporary_tokens(self) -> list[Pair]:
        stores = self._state.stores()
        return [
            each.read(max(each.lasting.seen, each.tail.first_visible(each.seen))) for each in stores if each.lasting
        ]

    @property
    def temp_key_cache(self) -> list[Tensor]:
        """Each layer's temporary keys; empty when there are none."""
        return [keys for keys, _ in self._temporary_tokens()]

    @property
    def temp_value_cache(self) -> list[Tensor]:
        """Each layer's temporary values; empty when there are none."""
        return [values for _, values in self._temporary_tokens()]

    def clear_temp_kv_cache(self) -> None:
        """Drop the temporary tokens."""
        state = self._state
        for store in state.stores():
            if store.lasting is not None:
                vars(store).update(vars(store.lasting.fork()))
        state.counted, state.record = None, state.record.truncated(state.seen)
        if not self:
            self.reset()
