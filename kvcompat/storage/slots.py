"""A flat run of keys and values, (slots, head_dim): as they are, or quantised in KIVI's layout (Liu et al. 2024)."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvcompat.storage.base import Pair, State, bytes_of


class Precision(NamedTuple):
    bits: int
    tokens: int
    """How many tokens share a key's range."""
    channels: int
    """How many channels share a value's range."""
    sinks: int = 0
    """How many of a run's first keys have a range each, which makes them exact."""

    def groups(self, count: int) -> list[int]:
        """The sizes of the groups in a run of slots. The short one comes first."""
        alone = min(self.sinks, count)
        whole, rest = divmod(count - alone, self.tokens)
        return [1] * alone + [rest] * bool(rest) + [self.tokens] * whole


@dataclass(frozen=True)
class Plain:
    keys: Tensor
    values: Tensor

    @property
    def widths(self) -> tuple[int, int]:
        return self.keys.shape[1], self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return bytes_of(self.keys, self.values)

    def read(self) -> Pair:
        return self.keys, self.values

    def take(self, slots: Tensor) -> "Plain":
        return Plain(self.keys.index_select(0, slots), self.values.index_select(0, slots))

    def join(self, other: "Plain") -> "Plain":
        return Plain(torch.cat([self.keys, other.keys]), torch.cat([self.values, other.values]))

    def detach(self) -> "Plain":
        return Plain(self.keys.detach(), self.values.detach())

    def state(self) -> State:
        return dict(vars(self))


@dataclass(frozen=True)
class Packed:
    """Slots are only ever taken or joined, so each token is quantised once. A range is (lowest value, step)."""

    keys: Tensor
    """(slots, bytes)"""
    values: Tensor
    key_ranges: Tensor
    """(groups, 2, head_dim): one for each channel of a group of consecutive slots."""
    sizes: Tensor
    """(groups,): how many slots each group has."""
    value_ranges: Tensor
    """(slots, 2, groups): one for each group of channels of a slot."""
    like: Tensor
    """An empty (0, value width) tensor of the original dtype."""
    bits: int

    @classmethod
    def of(cls, keys: Tensor, values: Tensor, counts: list[int], precision: Precision) -> "Packed":
        """Quantise runs of `counts` slots. No group spans two runs."""
        bits, group = precision.bits, precision.channels
        sizes = torch.tensor([size for count in counts for size in precision.groups(count)], dtype=torch.int32)
        sizes = sizes.to(keys.device)
        like, keys, values = values.new_empty(0, values.shape[1]), keys.detach().float(), values.detach().float()

        owner = torch.repeat_interleave(sizes, output_size=len(keys)).long()
        low, high = (
            keys.new_zeros(len(sizes), keys.shape[1]).scatter_reduce_(
                0, owner[:, None].expand_as(keys), keys, reduction, include_self=False
            )
            for reduction in ("amin", "amax")
        )
        key_ranges = _ranges(low, high, bits, like.dtype)
        key_codes = _encode(keys, key_ranges[owner], bits)

        channels = max(size for size in range(1, min(group, values.shape[1]) + 1) if values.shape[1] % size == 0)
        grouped = values.view(len(values), values.shape[1] // channels, channels)
        value_ranges = _ranges(grouped.amin(2), grouped.amax(2), bits, like.dtype)
        value_codes = _encode(grouped, value_ranges[..., None], bits)
        return cls(key_codes, value_codes, key_ranges, sizes, value_ranges, like, bits)

    @property
    def widths(self) -> tuple[int, int]:
        return self.key_ranges.shape[2], self.like.shape[1]

    @property
    def nbytes(self) -> int:
        return bytes_of(*vars(self).values())

    def _owners(self) -> Tensor:
        return torch.repeat_interleave(self.sizes, output_size=len(self.keys))

    def read(self) -> Pair:
        owners, ranges = self._owners(), self.key_ranges.float()
        keys = _decode(self.keys, self.bits, self.widths[0])
        keys.mul_(ranges[:, 1].index_select(0, owners)).add_(ranges[:, 0].index_select(0, owners))
        ranges, values = self.value_ranges.float()[..., None], _decode(self.values, self.bits, self.widths[1])
        groups = ranges.shape[2]
        values.view(len(values), groups, self.widths[1] // groups).mul_(ranges[:, 1]).add_(ranges[:, 0])
        return keys.to(self.like.dtype), values.to(self.like.dtype)

    def take(self, slots: Tensor) -> "Packed":
        groups, sizes = self._owners()[slots].unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
        taken = {name: getattr(self, name).index_select(0, slots) for name in ("keys", "values", "value_ranges")}
        return replace(self, key_ranges=self.key_ranges[groups], sizes=sizes.int(), **taken)

    def join(self, other: "Packed") -> "Packed":
        names = [field.name for field in fields(self) if field.name != "bits"]
        return Packed(*(torch.cat([getattr(self, name), getattr(other, name)]) for name in names), self.bits)  # type: ignore[call-arg, arg-type]

    def detach(self) -> "Packed":
        return self

    def state(self) -> State:
        return dict(vars(self))


def _ranges(low: Tensor, high: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """Ranges take 16 bits: float16 for its precision, or bfloat16 for the rare numbers that float16 cannot reach."""
    ranges = torch.stack([low, (high - low) / (2**bits - 1)], 1)
    fits = dtype == torch.float16 or not ranges.numel() or bool(ranges.abs().max() < torch.finfo(torch.float16).max)
    return ranges.to(torch.float16 if fits else torch.bfloat16)


def _encode(numbers: Tensor, ranges: Tensor, bits: int) -> Tensor:
    """Round to codes, and pack them: byte j holds the channels j, j + bytes, and so on, from its low bits up."""
    low, step = ranges.float().unbind(1)
    codes = ((numbers - low) / step).nan_to_num_(0).round_().clamp_(0, 2**bits - 1).to(torch.uint8).flatten(1)
    planes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (8 // bits))).chunk(8 // bits, 1)
    packed = planes[0].clone(memory_format=torch.contiguous_format)
    for index, plane in enumerate(planes[1:], 1):
        packed |= plane << (index * bits)
    return packed


def _decode(packed: Tensor, bits: int, width: int) -> Tensor:
    planes = [(packed >> shift if shift else packed) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.cat(planes, 1)[:, :width].to(torch.float32, memory_format=torch.contiguous_format)
