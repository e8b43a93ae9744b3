"""One layer of a `CompressedCache` on its way through the model's attention."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kvcompat.attention.deferred import Context
from kvcompat.attention.restored import UNREACHABLE, Restored
from kvcompat.attention.seam import Call
from kvcompat.attention.step import Step
from kvcompat.errors import CacheError
from kvcompat.storage.base import Pair
from kvcompat.storage.evicting import Evicting

Observer = Callable[[Call, Tensor | None], None]
"""Is told of each call of attention, and of its keys if they are not those of the storage."""


class CompressedLayer(Context):
    def __init__(self, store: Evicting, step: Step, observe: Observer) -> None:
        self.store, self.step, self.observe = store, step, observe
        self._restored: Restored | None = None

    def attend(self, call: Call) -> Any:
        if not call.readable_mask(self.store.seen):
            raise CacheError("this model's mask does not cover every token, so it cannot be applied to a chosen few")
        self.observe(call, None)
        if call.has_column_bias:
            restored = Restored(self.store)
            return restored.attend(call, restored.keys, restored.values)
        return call.over(self.store.segments(), call.mask_for(self.store))

    def tensors(self) -> Pair:
        if self.step.reworked is not self:
            finish(self.step)
            self.store.reworked, self._restored, self.step.reworked = True, Restored(self.store), self
        assert self._restored is not None
        return self._restored.keys, self._restored.values

    def attend_reworked(self, call: Call, keys: Tensor, values: Tensor) -> Any:
        assert self._restored is not None
        if self._restored.reader not in (None, call.module):
            if self.step.prefix:  # cross-attention
                return call.own(keys, values, call.mask)
            raise CacheError(UNREACHABLE)
        output = self._restored.attend(call, keys, values)
        self.observe(call, keys)
        return output


def finish(step: Step) -> None:
    """Let go of the last layer that the model reworked. Its keys must have come to the seam."""
    layer, step.reworked = step.reworked, None
    if isinstance(layer, CompressedLayer) and layer._restored is not None:
        reader, layer._restored = layer._restored.reader, None
        if reader is None:
            raise CacheError(UNREACHABLE)
