"""Allocating, measuring and checking tensors of keys and values, and choosing their rows."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from kvcompat.errors import CacheError

Pair = tuple[Tensor, Tensor]
"""Keys and values."""
HeadShape = tuple[int, int, int]
"""(kv_heads, key width, value width)"""


class Rows(NamedTuple):
    """A choice of rows, as a list and as a tensor, so that no layer has to wait for the device to read it."""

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


def run_length(items: Sequence[int]) -> int:
    """The largest n for which `items` is made of blocks of n equal items."""
    return math.gcd(*(len(list(run)) for _, run in groupby(items)))


def for_rows(tensor: Tensor, rows: int) -> Tensor:
    """A tensor whose rows each serve a run of the batch's rows, with one row for each of those."""
    if tensor.shape[0] in (1, rows):
        return tensor.expand(rows, *tensor.shape[1:])
    return tensor.repeat_interleave(rows // tensor.shape[0], 0)


def check_pair(keys: Tensor, values: Tensor) -> None:
    for name, tensor in (("keys", keys), ("values", values)):
        if not isinstance(tensor, Tensor) or tensor.ndim != 4:
            found = f"shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise CacheError(f"{name} must be a tensor of shape (rows, kv_heads, tokens, head_dim), not {found}")
    if keys.shape[:3] != values.shape[:3]:
        raise CacheError(
            f"keys of shape {tuple(keys.shape)} and values of shape {tuple(values.shape)} "
            "must agree in rows, kv_heads and tokens"
        )


def head_shape(keys: Tensor, values: Tensor) -> HeadShape:
    return keys.shape[1], keys.shape[-1], values.shape[-1]


def check_heads(held: HeadShape, keys: Tensor, values: Tensor) -> None:
    given = head_shape(keys, values)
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


def allocate(like: Tensor, rows: int, slots: int, dtype: torch.dtype | None = None, *, zeroed: bool = True) -> Tensor:
    """A (rows, kv_heads, slots, head_dim) tensor that can be written both in and out of inference mode."""
    shape = (rows, like.shape[1], slots, like.shape[3])
    make = torch.zeros if zeroed else torch.empty
    if torch.compiler.is_compiling():
        return make(shape, dtype=dtype or like.dtype, device=like.device)
    with torch.inference_mode(False):
        return make(shape, dtype=dtype or like.dtype, device=like.device)
