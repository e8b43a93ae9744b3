"""What every storage offers to the caches above it."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from kvcompat.errors import CacheError

Pair = tuple[Tensor, Tensor]
State = dict[str, Any]
"""Tensors and JSON values, nested in dicts and lists."""

S = TypeVar("S", bound="Store")


class Rows(NamedTuple):
    """A choice of rows. It is read to the host once, so that no layer has to wait for the device."""

    picks: list[int]
    tensor: Tensor

    @classmethod
    def of(cls, picks: Iterable[int]) -> "Rows":
        picks = list(picks)
        return cls(picks, torch.tensor(picks, dtype=torch.long))

    @classmethod
    def repeated(cls, rows: int, times: int) -> "Rows":
        return cls.of(row for row in range(rows) for _ in range(times))

    def take(self, tensor: Tensor) -> Tensor:
        return tensor.index_select(0, self.tensor.to(tensor.device, non_blocking=tensor.is_cuda))


def run_length(items: list[int]) -> int:
    """The largest n for which `items` is made of blocks of n equal items."""
    return math.gcd(*(len(list(run)) for _, run in groupby(items)))


class Store(ABC):
    """The keys and values of one layer. `side` is 0 for keys and 1 for values."""

    window: int | None = None
    """The model's sliding window in this layer, the query included, if the storage makes use of it."""
    edited = False
    """Whether a user has assigned tensors since the cache last looked."""

    @property
    @abstractmethod
    def seen(self) -> int:
        """How many tokens went in, whatever was evicted."""

    @property
    @abstractmethod
    def rows(self) -> int: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @property
    def used(self) -> bool:
        return self.rows > 0

    @property
    def filled(self) -> bool:
        return self.rows > 0

    def has(self, side: int) -> bool:
        """Whether `tensor(side)` is anything but None."""
        return self.used

    def offload(self) -> None:
        """Move to host memory until the next update."""
        raise CacheError("only growing and static caches can be offloaded")

    @abstractmethod
    def check(self, keys: Tensor, values: Tensor) -> None:
        """Refuse a pair of tensors that `update` could not add."""

    @abstractmethod
    def update(self, keys: Tensor, values: Tensor) -> Pair:
        """Add tokens, and return what they attend to."""

    @abstractmethod
    def tensor(self, side: int) -> Any:
        """What users see as the layer's keys or values; None before the first update."""

    def assign(self, side: int, tensor: Any) -> None:
        raise CacheError("this cache's tensors cannot be assigned; use truncate() and update(), or a DynamicCache")

    def span(self, tokens: int) -> tuple[int, int]:
        """How many slots the next update of `tokens` returns, and the column of the first."""
        return self.seen + tokens, 0

    def obstacle(self, length: int) -> str | None:
        """Why a rollback to `length`, which is above 0 and below `seen`, cannot be exact."""
        return None

    @abstractmethod
    def truncate(self, length: int) -> None: ...

    @abstractmethod
    def select(self, rows: Rows) -> None: ...

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def detach(self) -> None: ...

    @abstractmethod
    def state(self) -> State:
        """The contents, in the words of the file format."""

    @abstractmethod
    def load(self, state: State) -> None: ...

    def fork(self: S) -> S:
        """A storage with the same contents. Neither sees the other's later changes."""
        return copy.copy(self)

    def snapshot(self) -> Any:
        return self.fork()

    def restore(self, snapshot: Any) -> None:
        self.__dict__ = vars(snapshot.fork())


def check_pair(keys: Tensor, values: Tensor) -> None:
    if type(keys) is type(values) is Tensor and keys.ndim == 4 and keys.shape == values.shape:
        return
    for name, tensor in (("keys", keys), ("values", values)):
        if not isinstance(tensor, Tensor) or tensor.ndim != 4:
            found = f"shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise CacheError(f"{name} must be a tensor of shape (rows, kv_heads, tokens, head_dim), not {found}")
    if keys.shape[:3] != values.shape[:3]:
        raise CacheError(
            f"keys of shape {tuple(keys.shape)} and values of shape {tuple(values.shape)} "
            "must agree in rows, kv_heads and tokens"
        )


def heads_of(keys: Tensor, values: Tensor) -> tuple[int, int, int]:
    """(kv_heads, key width, value width)"""
    return keys.shape[1], keys.shape[-1], values.shape[-1]


def check_heads(held: tuple[int, int, int], keys: Tensor, values: Tensor) -> None:
    given = heads_of(keys, values)
    if held != given:
        raise CacheError(
            f"the cache holds tensors of shape (kv_heads, key width, value width) = {held}, but got {given}; "
            "it was filled by another model, so reset() it or use a new cache"
        )


def check_rows(held: int, given: int) -> None:
    if held not in (0, 1, given):
        raise CacheError(
            f"the cache holds a batch of {held} rows, but got {given}; only a one-row cache serves any batch, so call "
            "reset(), batch_select_indices() or batch_repeat_interleave() first"
        )


def bytes_of(*tensors: object) -> int:
    """The memory that these tensors keep alive, each allocation counted once."""
    storages = (tensor.untyped_storage() for tensor in tensors if isinstance(tensor, Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def holders(tensor: Tensor) -> int:
    """How many tensors, this one included, refer to its memory."""
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def allocate(like: Tensor, rows: int, slots: int, dtype: torch.dtype | None = None, *, zeroed: bool = True) -> Tensor:
    """A tensor that can be written both in and out of inference mode."""
    shape = (rows, like.shape[1], slots, like.shape[3])
    make = torch.zeros if zeroed else torch.empty
    if torch.compiler.is_compiling():
        return make(shape, dtype=dtype or like.dtype, device=like.device)
    with torch.inference_mode(False):
        return make(shape, dtype=dtype or like.dtype, device=like.device)
