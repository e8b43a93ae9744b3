"""Attention over a layer from which tokens have been evicted."""

from collections.abc import Callable

from torch import Tensor, nn

from kvcompat.adapters import masks
from kvcompat.adapters.attention import Attention, AttentionCall
from kvcompat.caches.context import ForwardContext
from kvcompat.caches.lazy import LayerView
from kvcompat.errors import CacheError
from kvcompat.kernels.reference import joined
from kvcompat.storage.layer import LayerStore, dense
from kvcompat.storage.span import SegmentedKV
from kvcompat.storage.tensors import Pair

UNREACHABLE = (
    "this model attends to its cached keys where evicted tokens cannot be hidden; use DynamicCache or QuantizedCache"
)


class EvictedView(LayerView):
    """`observe` is told of each call of attention, and of its keys if the model has transformed them.

    Some models work on their keys between the cache and its attention: latent attention expands them, for one. Others
    add a bias for each column. They get every column, with zeros in the evicted ones, and the backend hides those.
    """

    def __init__(
        self,
        store: LayerStore,
        kv: SegmentedKV,
        context: ForwardContext,
        observe: Callable[[AttentionCall, Tensor | None], None],
    ) -> None:
        self.store, self.kv, self.context, self.observe, self.slots = store, kv, context, observe, store.tail.seen
        self._tensors: Pair | None = None
        self.reader: nn.Module | None = None
        """The attention module that has used the transformed keys."""

    def attend(self, call: AttentionCall) -> Attention:
        self.observe(call, None)
        if not self.kv.spans:
            return call.over_dense(self.kv.keys, self.kv.values)
        if call.fits_kernels and (causal := call.causal_mask(self.slots)) is not None:
            return call.in_kernel(self.kv, causal)
        if call.has_column_bias:
            return self._over_every_column(call, *dense(self.kv, 0, self.slots))
        keys, values, columns = joined(self.kv, self.slots)
        return call.under(keys, values, self._mask(call, columns))

    def _mask(self, call: AttentionCall, columns: Tensor) -> Tensor:
        """The call's mask for the slots with these (rows, kv_heads, slots) columns, with a mask for each query head."""
        columns = columns.repeat_interleave(call.query.shape[1] // columns.shape[1], 1)
        if (causal := call.causal_mask(self.slots)) is not None:
            return causal.batch.visible(columns.to(causal.batch.device), call.query.shape[2], causal.window).to(
                columns.device
            )
        if (mask := call.tensor_mask(self.slots)) is None:
            raise CacheError("this model's mask does not cover every token, so it cannot be applied to a chosen few")
        picked = masks.bias_of(mask, call.query.dtype).take_along_dim(columns.clamp(min=0)[:, :, None], 3)
        return picked.masked_fill(columns[:, :, None] < 0, masks.lowest(picked.dtype))

    def _over_every_column(self, call: AttentionCall, keys: Tensor, values: Tensor) -> Attention:
        if not self.kv.spans:
            return call.over_dense(keys, values)
        columns = joined(self.kv, self.slots).columns
        every = columns.new_full((*columns.shape[:2], self.slots + 1), -1)  # empty slots go to the spare column
        every = every.scatter_(2, columns.masked_fill(columns < 0, self.slots), columns)[..., :-1]
        return call.under(keys, values, self._mask(call, every))

    def tensors(self) -> Pair:
        if self._tensors is None:
            release_transformed(self.context)
            self.store.keys_transformed, self.context.transformed = True, self
            self._tensors = dense(self.kv, 0, self.slots)
        return self._tensors

    def attend_transformed(self, call: AttentionCall, keys: Tensor, values: Tensor) -> Attention:
        if self.reader not in (None, call.module) and self.context.signature.prefix:  # cross-attention
            return call.over_dense(keys, values)
        if self.reader not in (None, call.module) or keys.ndim != 4 or keys.shape[2] != self.slots:
            raise CacheError(UNREACHABLE)
        self.reader, output = call.module, self._over_every_column(call, keys, values)
        self.observe(call, keys)
        return output


def release_transformed(context: ForwardContext) -> None:
    """Let go of the last layer whose keys the model transformed. They must have come to the backend."""
    view, context.transformed = context.transformed, None
    if isinstance(view, EvictedView):
        view._tensors = None
        if view.reader is None:
            raise CacheError(UNREACHABLE)
