"""What `update` hands to an attached model when the keys do not lie in one tensor."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kvcompat.errors import CacheError
from kvcompat.storage.base import Pair

if TYPE_CHECKING:
    from kvcompat.attention.seam import Call


class Context(ABC):
    """All that the queries of one layer attend to."""

    @abstractmethod
    def attend(self, call: "Call") -> tuple[Tensor, Any]:
        """The result of the attention interface."""

    def tensors(self) -> Pair:
        """Plain keys and values, for a model that works on them between the cache and its attention."""
        raise CacheError(
            "this model changes its keys or values between the cache and its attention, so a cache with a "
            "window cannot serve it; use DynamicCache, QuantizedCache or CompressedCache"
        )

    def attend_reworked(self, call: "Call", keys: Tensor, values: Tensor) -> Any:
        """Attention over what the model has made of `tensors`, for a context that has set `Step.reworked`."""
        raise NotImplementedError

    def deferred(self, keys: Tensor, values: Tensor, slots: int) -> Any:
        return Deferred(self, 0, keys, slots), Deferred(self, 1, values, slots)


class Deferred:
    """Stands for keys or values on their way to the seam. Any other use turns it into a real tensor."""

    ndim = 4

    def __init__(self, context: Context, side: int, new: Tensor, slots: int) -> None:
        self.context, self.side, self.dtype, self.device = context, side, new.dtype, new.device
        self.shape = torch.Size((new.shape[0], new.shape[1], slots, new.shape[3]))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "Deferred":
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        return self if probe.to(*args, **kwargs) is probe else self.real().to(*args, **kwargs)

    def real(self) -> Tensor:
        return self.context.tensors()[self.side]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.real(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Deferred, Deferred.real, (args, kwargs or {}))
        return func(*args, **kwargs)


def _operator(name: str) -> Any:
    return lambda self, *args: getattr(self.real(), name)(*args)


for _name in ("getitem", "len", "neg", "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "pow", "matmul"):
    setattr(Deferred, f"__{_name}__", _operator(f"__{_name}__"))
