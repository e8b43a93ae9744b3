"""`Span`: frozen keys and values, which rows, caches and the prefix store share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from kvcompat.storage.codec import Codec, Plain
from kvcompat.storage.tensors import HeadShape, Pair, bytes_of, for_rows


class Rectangle(NamedTuple):
    """Slots laid out as (rows, kv_heads, slots). A head that holds fewer than others starts with empty slots."""

    keys: Tensor
    values: Tensor
    columns: Tensor
    """Each slot's column; -1 if it is empty."""


@dataclass(frozen=True, eq=False)
class Span:
    """What is kept of the columns from `start` to `stop`. Each head of each row has a run of slots, in text order.

    A span may have fewer rows than the batch that reads it: each of its rows then serves a run of consecutive rows.
    """

    slots: Codec
    starts: tuple[int, ...]
    """The first slot of each head, row after row."""
    lengths: tuple[int, ...]
    kv_heads: int
    start: int
    stop: int
    columns: Tensor | None = None
    """(slots,): each slot's column. None if every head has every column."""
    scores: Tensor | None = None
    """(slots,): each slot's score at the last eviction, for the methods that build on it."""
    plans: dict[object, object] = field(default_factory=dict, init=False, repr=False)
    """Where a kernel keeps what it has worked out about this span."""

    @classmethod
    def of(cls, keys: Tensor, values: Tensor, start: int) -> "Span":
        """Dense tensors as a span, without a copy if they are views of a tail. Nobody may write to them afterwards."""
        rows, heads, tokens, _ = keys.shape
        capacity = keys.stride(1) // keys.shape[3]
        if not all(_is_tail_view(each, capacity) for each in (keys, values)):
            keys, values, capacity = keys.contiguous(), values.contiguous(), tokens
        extent = (rows * heads - 1) * capacity + tokens
        flat = (
            each.flatten(0, 2) if capacity == tokens else each.as_strided((extent, each.shape[3]), (each.shape[3], 1))
            for each in (keys, values)
        )
        starts = tuple(head * capacity for head in range(rows * heads))
        return cls(Plain(*flat), starts, (tokens,) * len(starts), heads, start, start + tokens)

    @classmethod
    def of_runs(
        cls, slots: Codec, lengths: Sequence[int], kv_heads: int, start: int, stop: int, columns: Tensor | None = None
    ) -> "Span":
        """A span whose heads follow each other with no gap."""
        return cls(slots, (0, *accumulate(lengths[:-1])), tuple(lengths), kv_heads, start, stop, columns)

    def __reduce__(self) -> tuple[object, ...]:
        own = self.compact().detach()
        return Span, (own.slots, own.starts, own.lengths, own.kv_heads, own.start, own.stop, own.columns, own.scores)

    @property
    def rows(self) -> int:
        return len(self.starts) // self.kv_heads

    @property
    def heads(self) -> HeadShape:
        return self.kv_heads, *self.slots.widths

    @property
    def nbytes(self) -> int:
        return self.slots.nbytes + bytes_of(self.columns, self.scores)

    @cached_property
    def stride(self) -> int | None:
        """The slots from one head to the next, if the heads are equally long and evenly spaced."""
        first, length = self.starts[0], self.lengths[0]
        stride = self.starts[1] - first if len(self.starts) > 1 else length
        even = all(start == first + index * stride for index, start in enumerate(self.starts))
        return stride if even and stride >= 0 and set(self.lengths) == {length} else None

    @cached_property
    def slots_by_row(self) -> list[int]:
        return [
            sum(self.lengths[start : start + self.kv_heads]) for start in range(0, len(self.lengths), self.kv_heads)
        ]

    def slot_table(self) -> Tensor:
        """(rows, kv_heads, most slots): the index of each head's slots, with -1 before its first."""
        lengths, back = torch.tensor(self.lengths)[:, None], torch.arange(-max(self.lengths), 0)
        table = (torch.tensor(self.starts)[:, None] + lengths + back).masked_fill(back < -lengths, -1)
        return table.view(self.rows, self.kv_heads, len(back)).to(self.slots.keys.device, non_blocking=True)

    def spread(self, flat: Tensor) -> Tensor:
        """A tensor with an item for each slot, as (rows, kv_heads, most slots, ...): a view, if there is a `stride`."""
        shape = (self.rows, self.kv_heads, max(self.lengths), *flat.shape[1:])
        if self.stride is not None:
            head = self.stride * flat.stride(0)
            return flat[self.starts[0] :].as_strided(shape, (self.kv_heads * head, head, *flat.stride()))
        table = self.slot_table()
        filler = table[..., -1:].clamp(min=0)  # an empty slot repeats one of its own head, so that it is finite
        return flat.index_select(0, torch.where(table < 0, filler, table).flatten()).view(shape)

    def read(self) -> Pair:
        """The keys and values of `rectangle`. Packed ones are dequantised."""
        keys, values = self.slots.read()
        return self.spread(keys), self.spread(values)

    def column_table(self) -> Tensor:
        """The columns of `rectangle`."""
        if self.columns is None:
            every = torch.arange(self.start, self.stop, device=self.slots.keys.device)
            return every.expand(self.rows, self.kv_heads, -1)
        columns = self.spread(self.columns).long()
        return columns if self.stride is not None else columns.masked_fill(self.slot_table() < 0, -1)

    def shifted_columns(self, rows: int, shift: Sequence[int] | None) -> Tensor:
        """`column_table` for each row of a batch that reads the span under `SegmentedKV.shift`."""
        columns = for_rows(self.column_table(), rows)
        if shift is None:
            return columns
        return torch.where(columns < 0, -1, columns + torch.tensor(shift, device=columns.device)[:, None, None])

    def rectangle(self) -> Rectangle:
        return Rectangle(*self.read(), self.column_table())

    def take(self, table: Tensor) -> "Span":
        """A copy of the slots that a (rows, kv_heads, any) table names, skipping its -1s."""
        slots, lengths = table[table >= 0], (table >= 0).sum(2).flatten().tolist()
        columns, scores = (None if each is None else each[slots] for each in (self.columns, self.scores))
        taken = Span.of_runs(self.slots.take(slots), lengths, self.kv_heads, self.start, self.stop, columns)
        return replace(taken, scores=scores)

    def compact(self) -> "Span":
        """The same, with the heads in order and no slot that none of them uses."""
        tight = sum(self.lengths) == len(self.slots.keys) and self.starts[1:] == tuple(accumulate(self.lengths[:-1]))
        return self if tight else self.take(self.slot_table())

    def select(self, rows: Sequence[int]) -> "Span":
        """These rows. The memory of the others is given up."""
        return self if list(rows) == list(range(self.rows)) else self.take(self.slot_table()[list(rows)])

    def narrow(self, start: int, stop: int) -> "Span":
        """These columns, in the same memory. Every head must have every column."""
        assert self.columns is None and self.start <= start <= stop <= self.stop
        starts = tuple(first + start - self.start for first in self.starts)
        return Span(self.slots, starts, (stop - start,) * len(starts), self.kv_heads, start, stop)

    def before(self, stop: int) -> "Span":
        """The columns before `stop`. They stay in the same memory, unless that would hold on to much more."""
        if stop >= self.stop:
            return self
        if self.columns is not None:
            return replace(self.take(self.slot_table().masked_fill(self.column_table() >= stop, -1)), stop=stop)
        start = self.narrow(self.start, stop)
        return start.compact() if 2 * sum(start.lengths) < len(self.slots.keys) else start

    def can_join(self, later: "Span") -> bool:
        return type(self.slots) is type(later.slots) and (self.columns is None) == (later.columns is None)

    def join(self, later: "Span") -> "Span":
        """Each head's slots, followed by those that it has in `later`, which has the same rows and codec."""
        own, its = self.slot_table(), later.slot_table()
        table = torch.cat([own, torch.where(its < 0, its, its + len(self.slots.keys))], 2)
        columns, scores = (
            None if first is None or second is None else torch.cat([first, second])
            for first, second in ((self.columns, later.columns), (self.scores, later.scores))
        )
        both = replace(self, slots=self.slots.join(later.slots), stop=later.stop, columns=columns, scores=scores)
        return both.take(table)

    def to(self, device: torch.device | None, dtype: torch.dtype | None = None) -> "Span":
        columns, scores = (None if each is None else each.to(device) for each in (self.columns, self.scores))
        return replace(self, slots=self.slots.to(device, dtype), columns=columns, scores=scores)

    def detach(self) -> "Span":
        return replace(self, slots=self.slots.detach())


def _is_tail_view(tensor: Tensor, capacity: int) -> bool:
    _, heads, tokens, width = tensor.shape
    strides = (heads * capacity * width, capacity * width, width, 1)
    return capacity >= tokens and tensor.stride() == strides and not tensor.requires_grad


class SegmentedKV(NamedTuple):
    """All that one layer's queries may attend to, where it lies: spans, and then the tail's latest columns."""

    spans: tuple[Span, ...]
    keys: Tensor
    """(rows, kv_heads, slots, head_dim). The last slots are those of the queries' own tokens."""
    values: Tensor
    shift: tuple[int, ...] | None = None
    """For left-padded rows that share unpadded spans: how many columns later each row has them.

    The spans then cover that many of the tail's first columns too, and the tail's slots there are unused.
    """
