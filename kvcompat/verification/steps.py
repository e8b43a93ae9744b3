"""The record of a forward pass that is to be judged, and the ways in which a check can end early."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor


class Diverged(Exception):
    """The cache is wrong, in the step with the number `step`, or else in the latest."""

    def __init__(self, reason: str, step: int | None = None) -> None:
        super().__init__(reason)
        self.step = step


class NotApplicable(Exception):
    pass


class PastLastPosition(Exception):
    pass


class Held(NamedTuple):
    """What one layer of a lossy cache gave a step's queries, for the columns up to `stop`."""

    keys: Tensor
    """(rows, kv_heads, columns, head_dim)"""
    values: Tensor
    evicted: Tensor
    """(rows, kv_heads, columns)"""
    stop: int

    def part(self, rows: list[int], columns: slice, stop: int) -> "Held":
        return Held(self.keys[rows, :, columns], self.values[rows, :, columns], self.evicted[rows, :, columns], stop)


@dataclass
class Step:
    """One forward pass, over the columns of `ids` from `start` on."""

    number: int
    ids: Tensor
    mask: Tensor
    start: int
    logits: Tensor | None = None
    """Of the last columns, until they have been compared."""
    parents: list[int] = field(default_factory=list)
    """The row of the step before that each row continues."""
    is_generated: bool = False
    """Whether it is one of `generate`, which passes positions, and may rule tokens out of the logits."""
    is_shifted: bool = False
    """Whether left-padded rows continue one unpadded row, so that `start` counts from the end of each row's padding."""
    held: dict[int, Held] = field(default_factory=dict)

    @property
    def stop(self) -> int:
        return self.ids.shape[1]

    def until(self, stop: int) -> "Step":
        """What is left of it after a rollback."""
        return replace(self, ids=self.ids[:, :stop], mask=self.mask[:, :stop], logits=None)

    def row(self, index: int) -> "Step":
        """One row, without its padding. A step of one row stands for all."""
        row = min(index, len(self.ids) - 1)
        pad = int((self.mask[row] == 0).sum())
        moved = 0 if self.is_shifted else pad
        held = {layer: each.part([row], slice(moved, None), each.stop - moved) for layer, each in self.held.items()}
        ids, mask = (each[row : row + 1, pad:] for each in (self.ids, self.mask))
        return Step(self.number, ids, mask, self.start - moved, self.logits, [0], self.is_generated, held=held)
