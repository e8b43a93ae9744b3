"""Older tokens, of which each head of each row holds its own choice, with no room left for those that it dropped."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvcompat.storage.base import Rows, State, bytes_of
from kvcompat.storage.segment import Segment, slot_table
from kvcompat.storage.slots import Packed, Plain


@dataclass(frozen=True)
class Ragged:
    """The slots run head after head and row after row, each head's in the order of the text."""

    slots: Plain | Packed
    counts: list[list[int]]
    """(rows, kv_heads)"""
    stop: int
    """The column after the last that the slots were chosen from."""
    columns: Tensor | None = None
    """Each slot's column; None if nothing was dropped."""
    scores: Tensor | None = None
    """Each slot's score at the last eviction, for methods that build on it."""
    start = 0

    @property
    def rows(self) -> int:
        return len(self.counts)

    @property
    def heads(self) -> tuple[int, int, int]:
        return len(self.counts[0]), *self.slots.widths

    @property
    def nbytes(self) -> int:
        return self.slots.nbytes + bytes_of(self.columns, self.scores)

    def table(self) -> Tensor:
        return slot_table(self.counts, self.slots.keys.device)

    def segment(self, first: int = 0) -> Segment:
        keys, values = self.slots.read()
        slots = self.counts[0][0]
        if any(count != slots for row in self.counts for count in row):
            return Segment(keys, values, 0, self.stop, self.columns, self.counts)
        shape = (self.rows, len(self.counts[0]), slots)
        keys, values = keys.view(*shape, keys.shape[1]), values.view(*shape, values.shape[1])
        if self.columns is None:
            return Segment(keys[:, :, first:], values[:, :, first:], 0, self.stop - first)
        return Segment(keys, values, 0, self.stop, self.columns.view(shape))

    def take(self, table: Tensor, stop: int) -> "Ragged":
        """The slots that a (rows, kv_heads, any) table names, skipping its -1s."""
        slots = table[table >= 0]
        columns, scores = (None if each is None else each[slots] for each in (self.columns, self.scores))
        return Ragged(self.slots.take(slots), (table >= 0).sum(2).tolist(), stop, columns, scores)

    def select(self, rows: Rows) -> "Ragged":
        return self.take(rows.take(self.table()), self.stop)

    def truncate(self, length: int) -> "Ragged":
        assert self.columns is None
        return self.take(self.table()[..., :length], length)

    def join(self, later: "Ragged") -> "Ragged":
        """Each head's slots, followed by those that it has in `later`."""
        mine, theirs = self.table(), later.table()
        table = torch.cat([mine, torch.where(theirs < 0, theirs, theirs + len(self.slots.keys))], 2)
        slots: Any = self.slots
        columns, scores = (
            None if first is None or second is None else torch.cat([first, second])
            for first, second in ((self.columns, later.columns), (self.scores, later.scores))
        )
        return Ragged(slots.join(later.slots), self.counts, later.stop, columns, scores).take(table, later.stop)

    def detach(self) -> "Ragged":
        return replace(self, slots=self.slots.detach())

    def state(self) -> State:
        return {**vars(self), "kind": "ragged", "slots": self.slots.state()}

    @classmethod
    def load(cls, state: State) -> "Ragged":
        slots = (Packed if "bits" in state["slots"] else Plain)(**state["slots"])
        if sum(map(sum, state["counts"])) != len(slots.keys):
            raise ValueError("a layer's counts do not add up to its slots")
        return cls(slots, state["counts"], state["stop"], state["columns"], state["scores"])
