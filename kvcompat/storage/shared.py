"""A prefix that several rows read without a copy each."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvcompat.storage.base import Rows, State, heads_of
from kvcompat.storage.buffer import Buffer
from kvcompat.storage.segment import Segment


@dataclass(frozen=True)
class Prefix:
    sides: tuple[Buffer, Buffer]
    start: int
    """The column of the first token."""

    @property
    def rows(self) -> int:
        return int(self.sides[0].like.shape[0])

    @property
    def heads(self) -> tuple[int, int, int]:
        return heads_of(self.sides[0].like, self.sides[1].like)

    @property
    def nbytes(self) -> int:
        return sum(side.nbytes for side in self.sides)

    def segment(self, first: int) -> Segment:
        """The columns from `first` on, counted from there."""
        keys, values = (side.view(first - self.start) for side in self.sides)
        return Segment(keys, values, 0, keys.shape[2])

    def _forked(self) -> "Prefix":
        return Prefix((self.sides[0].fork(), self.sides[1].fork()), self.start)

    def select(self, rows: Rows) -> "Prefix":
        twin = self._forked()
        for side in twin.sides:
            side.select(rows)
        return twin

    def truncate(self, length: int) -> "Prefix":
        twin = self._forked()
        for side in twin.sides:
            side.keep(0, length - self.start)
        return twin

    def detach(self) -> "Prefix":
        twin = self._forked()
        for side in twin.sides:
            side.detach()
        return twin

    def state(self) -> State:
        return {"kind": "prefix", "keys": self.sides[0].view(), "values": self.sides[1].view(), "start": self.start}

    @classmethod
    def load(cls, state: State) -> "Prefix":
        return cls((Buffer(state["keys"]), Buffer(state["values"])), state["start"])


class Shift(NamedTuple):
    """Rows whose left padding is stored after the prefix that they share."""

    pads: Tensor
    """(rows,)"""
    prefix: int

    @property
    def stop(self) -> int:
        """From this slot on, slots and columns are the same."""
        return self.prefix + int(self.pads.max())

    def columns(self, slots: int) -> Tensor:
        """(rows, slots): the column of each slot."""
        slot, pads, prefix = torch.arange(slots, device=self.pads.device), self.pads[:, None], self.prefix
        return torch.where(slot < prefix, slot + pads, torch.where(slot < prefix + pads, slot - prefix, slot))
