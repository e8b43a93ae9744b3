"""What `update` hands an attached model when a layer's keys do not lie in one tensor."""

from abc import ABC, abstractmethod
from typing import cast

import torch
from torch import Tensor

from kvcompat.adapters.attention import Attention, AttentionCall
from kvcompat.adapters.lazy import LazyTensor
from kvcompat.storage.layer import dense
from kvcompat.storage.span import SegmentedKV
from kvcompat.storage.tensors import Pair


class LayerView(ABC):
    """All that the queries of one layer attend to in one step."""

    slots: int
    """How many keys the model is told that there are."""

    @abstractmethod
    def attend(self, call: AttentionCall) -> Attention:
        """Attention, for a model that passes the keys and values on as it got them."""

    @abstractmethod
    def tensors(self) -> Pair:
        """Dense keys and values, for a model that works on them first."""

    def attend_transformed(self, call: AttentionCall, keys: Tensor, values: Tensor) -> Attention:
        """Attention over what the model has made of `tensors`, if this is `ForwardContext.transformed`."""
        return call.over_dense(keys, values)

    def stand_ins(self, keys: Tensor, values: Tensor) -> Pair:
        """The result of the update that added `keys` and `values`."""
        pair = LazyKV(), LazyKV()
        for lazy, new, is_values in ((pair[0], keys, False), (pair[1], values, True)):
            lazy.source, lazy.new, lazy.is_values, lazy.dtype, lazy.device = self, new, is_values, new.dtype, new.device
        return cast(Pair, pair)


class LazyKV(LazyTensor):
    """Stands for a layer's keys, or its values, on their way to the attention backend."""

    source: LayerView
    new: Tensor
    """The step's own keys or values."""
    is_values: bool
    dtype: torch.dtype
    device: torch.device

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size((*self.new.shape[:2], self.source.slots, self.new.shape[3]))

    def to(self, *args: object, **kwargs: object) -> object:
        unchanged = self.new.to(*args, **kwargs) is self.new  # type: ignore[call-overload]
        return self if unchanged else self.real().to(*args, **kwargs)  # type: ignore[call-overload]

    def real(self) -> Tensor:
        return self.source.tensors()[self.is_values]


class SpansView(LayerView):
    """A layer that holds every column from `first` to `stop`, some of them in spans."""

    def __init__(self, kv: SegmentedKV, first: int, stop: int) -> None:
        self.kv, self.first, self.stop, self.slots = kv, first, stop, stop - first
        self._tensors: Pair | None = None

    def tensors(self) -> Pair:
        self._tensors = self._tensors or dense(self.kv, self.first, self.stop)
        return self._tensors

    def attend(self, call: AttentionCall) -> Attention:
        causal = call.causal_mask(self.stop) if call.fits_kernels else None
        if causal is None:
            return call.over_dense(*self.tensors())
        if self.first and causal.window is None:  # a mask that was left out because it would hide nothing
            causal = causal._replace(window=self.slots - call.query.shape[2] + 1)
        return call.in_kernel(self.kv, causal)
