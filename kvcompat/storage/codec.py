"""The two codecs of a span: keys and values of (slots, head_dim) as they are, or packed in KIVI's layout.

KIVI is Liu et al. 2024, arXiv:2402.02750. A packed number is `zero + code * scale`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from kvcompat.storage.tensors import Pair, bytes_of

BITS = (8, 4, 3, 2)


class QuantConfig(NamedTuple):
    """How to quantise a run of slots."""

    key_bits: int
    value_bits: int
    group_size: int
    """How many tokens share a key channel's scale and zero, and how many channels share a value's."""
    sinks: int = 0
    """How many of the run's first keys are a group each, which keeps them at 16 bits."""

    def groups(self, count: int) -> list[int]:
        """The sizes of the groups of keys in a run of `count` slots. The short one comes first."""
        alone = min(self.sinks, count)
        whole, rest = divmod(count - alone, self.group_size)
        return [1] * alone + [rest] * bool(rest) + [self.group_size] * whole


class KeyGrid(NamedTuple):
    """The numbers that packed keys can take: the fields `key_zero`, `key_scale` and `group_sizes` of `Packed`."""

    zero: Tensor
    scale: Tensor
    sizes: Tensor

    @classmethod
    def of(cls, keys: Tensor, counts: list[int], config: QuantConfig) -> "KeyGrid":
        """The grid that spans each group of these float32 keys, which are consecutive runs of `counts` slots."""
        runs = [config.groups(count) for count in counts if count]
        sizes = torch.tensor([size for run in runs for size in run], dtype=torch.int32).to(keys.device)
        run_of_group = torch.tensor([index for index, run in enumerate(runs) for _ in run], dtype=torch.long)
        group = torch.repeat_interleave(sizes, output_size=len(keys)).long()
        low, high = (
            keys.new_zeros(len(sizes), keys.shape[1]).scatter_reduce_(
                0, group[:, None].expand_as(keys), keys, reduction, include_self=False
            )
            for reduction in ("amin", "amax")
        )
        return cls(*zero_and_scale(low, high, config.key_bits, run_of_group.to(keys.device)), sizes)

    def by_slot(self, slots: int) -> Pair:
        """The zero and the scale of each of the grid's `slots` slots: (slots, head_dim), in float32."""
        group = torch.repeat_interleave(self.sizes, output_size=slots)
        return self.zero.float().index_select(0, group), self.scale.float().index_select(0, group)


@dataclass(frozen=True, eq=False)
class Plain:
    """Slots in the model's own dtype."""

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

    def join(self, later: "Codec") -> "Plain":
        return Plain(torch.cat([self.keys, later.keys]), torch.cat([self.values, later.values]))

    def to(self, device: torch.device | None, dtype: torch.dtype | None) -> "Plain":
        return Plain(self.keys.to(device, dtype), self.values.to(device, dtype))

    def detach(self) -> "Plain":
        return Plain(self.keys.detach(), self.values.detach())


@dataclass(frozen=True, eq=False)
class Packed:
    """Slots in a few bits. They are only ever taken or joined, so each token is quantised once.

    Scales and zeros are float16 where that is precise enough, and else float32.
    """

    keys: Tensor
    """(slots, bytes): the codes, as `pack` lays them out."""
    values: Tensor
    key_zero: Tensor
    """(groups, head_dim): one for each channel of a group of consecutive slots."""
    key_scale: Tensor
    group_sizes: Tensor
    """(groups,) int32: how many slots each group of keys has. No group spans two heads."""
    value_zero: Tensor
    """(slots, groups): one for each of a slot's equal groups of consecutive channels."""
    value_scale: Tensor
    key_bits: int
    value_bits: int
    value_width: int
    dtype: torch.dtype
    """That of the keys and values that were quantised."""

    @classmethod
    def of(cls, keys: Tensor, values: Tensor, counts: list[int], config: QuantConfig) -> "Packed":
        """Quantise consecutive runs of `counts` slots, one run for each head."""
        keys = keys.detach().float()
        grid = KeyGrid.of(keys, counts, config)
        return cls.of_key_codes(quantise(keys, *grid.by_slot(len(keys)), config.key_bits), grid, values, config)

    @classmethod
    def of_key_codes(cls, key_codes: Tensor, grid: KeyGrid, values: Tensor, config: QuantConfig) -> "Packed":
        """The same, for keys that the caller has rounded to `grid`. Their codes are (slots, head_dim), a byte each."""
        dtype, values = values.dtype, values.detach().float()
        width = values.shape[1]
        channels = max(size for size in range(1, min(config.group_size, width) + 1) if width % size == 0)
        grouped = values.view(len(values), width // channels, channels)
        value_zero, value_scale = zero_and_scale(grouped.amin(2), grouped.amax(2), config.value_bits)
        value_codes = quantise(grouped, value_zero[..., None], value_scale[..., None], config.value_bits).flatten(1)
        codes = pack(key_codes, config.key_bits), pack(value_codes, config.value_bits)
        bits = config.key_bits, config.value_bits
        return cls(*codes, *grid, value_zero, value_scale, *bits, width, dtype)

    @property
    def widths(self) -> tuple[int, int]:
        return self.key_zero.shape[1], self.value_width

    @property
    def nbytes(self) -> int:
        return bytes_of(*self._tensors().values())

    @cached_property
    def group_starts(self) -> Tensor:
        """(groups + 1,) int64: the first slot of each group of keys, and then the number of slots."""
        return torch.nn.functional.pad(self.group_sizes.cumsum(0), (1, 0))

    def _tensors(self) -> dict[str, Tensor]:
        names = ("keys", "values", "key_zero", "key_scale", "group_sizes", "value_zero", "value_scale")
        return {name: getattr(self, name) for name in names}

    def _with(self, tensors: dict[str, Tensor]) -> "Packed":
        return replace(self, **tensors)  # type: ignore[arg-type]

    def _group_of_slot(self) -> Tensor:
        return torch.repeat_interleave(self.group_sizes, output_size=len(self.keys))

    def read(self) -> Pair:
        """The dequantised keys and values."""
        zero, scale = KeyGrid(self.key_zero, self.key_scale, self.group_sizes).by_slot(len(self.keys))
        keys = unpack(self.keys, self.key_bits, self.key_zero.shape[1]).mul_(scale).add_(zero)
        values, groups = unpack(self.values, self.value_bits, self.value_width), self.value_zero.shape[1]
        grouped = values.view(len(values), groups, self.value_width // groups)
        grouped.mul_(self.value_scale.float()[..., None]).add_(self.value_zero.float()[..., None])
        if self.dtype == torch.float16:  # a rounded scale can carry the highest code past the largest number
            largest = torch.finfo(self.dtype).max
            keys, values = keys.clamp_(-largest, largest), values.clamp_(-largest, largest)
        return keys.to(self.dtype), values.to(self.dtype)

    def take(self, slots: Tensor) -> "Packed":
        groups, sizes = self._group_of_slot()[slots].unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
        by_slot = ("keys", "values", "value_zero", "value_scale")
        taken = {name: getattr(self, name).index_select(0, slots) for name in by_slot}
        by_group = {"key_zero": self.key_zero[groups], "key_scale": self.key_scale[groups], "group_sizes": sizes.int()}
        return self._with(taken | by_group)

    def join(self, later: "Codec") -> "Packed":
        return self._with({name: torch.cat([own, getattr(later, name)]) for name, own in self._tensors().items()})

    def to(self, device: torch.device | None, dtype: torch.dtype | None) -> "Packed":
        moved = self._with({name: tensor.to(device) for name, tensor in self._tensors().items()})
        return replace(moved, dtype=dtype or self.dtype)

    def detach(self) -> "Packed":
        return self


Codec = Plain | Packed


def zero_and_scale(low: Tensor, high: Tensor, bits: int, pools: Tensor | None = None) -> Pair:
    """For groups that run from `low` to `high`: in float16, unless its rounding would cost more than half a step.

    Groups with the same number in `pools` are judged together, so that one which happens to be narrow decides nothing.
    """
    levels = 2**bits - 1
    scale = high / levels - low / levels  # their difference may overflow
    short_zero, short_scale = low.half(), scale.half()
    error = (short_zero - low).abs() + levels * (short_scale - scale).abs()
    excess = error - torch.where(scale > 0, scale / 2, low.abs() * 2**-10)
    if pools is not None:
        excess = torch.zeros_like(excess).index_add_(0, pools, excess)
    return (short_zero, short_scale) if bool((excess <= 0).all()) else (low, scale)


def quantise(numbers: Tensor, zero: Tensor, scale: Tensor, bits: int) -> Tensor:
    """The nearest codes, a byte each."""
    return ((numbers - zero.float()) / scale.float()).nan_to_num_(0).round_().clamp_(0, 2**bits - 1).to(torch.uint8)


def pack(codes: Tensor, bits: int) -> Tensor:
    """(slots, channels) codes as bytes. Of n bytes, byte j holds the channels j, j + n and so on, from its low bits up.

    Three bits are the low two of every code packed like that, followed by the high one packed like that.
    """
    if bits == 3:
        return torch.cat([pack(codes & 3, 2), pack(codes >> 2, 1)], 1)
    planes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (8 // bits))).chunk(8 // bits, 1)
    packed = planes[0].clone(memory_format=torch.contiguous_format)
    for index, plane in enumerate(planes[1:], 1):
        packed |= plane << (index * bits)
    return packed


def unpack(packed: Tensor, bits: int, width: int) -> Tensor:
    """The (slots, `width`) codes that `pack` made these bytes of, in float32."""
    if bits == 3:
        split = -(-width // 4)
        return unpack(packed[:, :split], 2, width).add_(unpack(packed[:, split:], 1, width), alpha=4)
    planes = [(packed >> shift if shift else packed) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.cat(planes, 1)[:, :width].to(torch.float32, memory_format=torch.contiguous_format)
