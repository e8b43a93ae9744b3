"""`LazyTensor`: stands for a tensor on its way through a model to the attention backend."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor


class LazyTensor(ABC):
    """It knows its shape. Any other use, by torch or through a method or an operator, makes the real tensor."""

    ndim = 4
    shape: torch.Size

    @abstractmethod
    def real(self) -> Tensor: ...

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "LazyTensor":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.real(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*real(args), **{name: real(value) for name, value in (kwargs or {}).items()})


def real(value: Any) -> Any:
    """`value`, or the lists and tuples in it, with real tensors in place of lazy ones."""
    if type(value) in (list, tuple):
        return type(value)(map(real, value))
    return value.real() if isinstance(value, LazyTensor) else value


def _operator(name: str) -> Any:
    return lambda self, *args: getattr(self.real(), name)(*real(args))


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul", "and", "or", "xor"):
    for _variant in (f"__{_name}__", f"__r{_name}__"):
        setattr(LazyTensor, _variant, _operator(_variant))
for _name in ("getitem", "setitem", "len", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(LazyTensor, f"__{_name}__", _operator(f"__{_name}__"))
