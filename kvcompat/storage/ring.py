"""A fixed number of slots that hold each row's first tokens, the sinks, and its latest ones."""

from typing import Any

import torch
from torch import Tensor

from kvcompat.storage.base import (
    Pair,
    Rows,
    State,
    Store,
    allocate,
    bytes_of,
    check_heads,
    check_rows,
    heads_of,
    holders,
    needs_grad,
)


class Ring(Store):
    """Padding is not stored. A token's *rank* is its index among the real tokens of its row."""

    def __init__(self, size: int, sinks: int, reach: int | None = None) -> None:
        self.size, self.sinks, self.reach = size, sinks, reach
        self.reset()

    def reset(self) -> None:
        self.sides: list[Tensor] = []
        self.counts: list[int] = []
        """How many real tokens each row has seen."""
        self._seen = 0

    @property
    def seen(self) -> int:
        return self._seen

    @property
    def rows(self) -> int:
        return len(self.counts)

    @property
    def nbytes(self) -> int:
        return bytes_of(*self.sides)

    def check(self, keys: Tensor, values: Tensor) -> None:
        if self.sides:
            check_heads(heads_of(*self.sides), keys, values)
            check_rows(self.rows, len(keys))

    def prepare(self, keys: Tensor, values: Tensor) -> None:
        """Check the new tokens, and make room for their rows."""
        self.check(keys, values)
        if not self.sides:
            self.sides = [allocate(new, len(new), self.size) for new in (keys, values)]
            self.counts = [0] * len(keys)
        if self.rows != len(keys):
            self.select(Rows.repeated(1, len(keys)))
        if self.sides[0].device != keys.device:
            self.sides = [side.to(keys.device) for side in self.sides]

    def write(self, keys: Tensor, values: Tensor, real: list[list[int]] | None = None) -> None:
        """Add prepared tokens. `real` lists each row's tokens that are not padding; None means all."""
        tokens, even = keys.shape[2], real is None and len(set(self.counts)) == 1
        for side, new in enumerate((keys, values)):
            held = self.sides[side]
            if needs_grad(held, new):
                held = held.clone()
            elif held.requires_grad or holders(held) > 1 or held.is_inference():
                held = allocate(held, len(held), self.size, zeroed=False).copy_(held.detach())
            if even:
                self._put(held, new, self.counts[0])
            else:
                for row, count in enumerate(self.counts):
                    chosen = slice(None) if real is None else real[row]
                    self._put(held[row : row + 1], new[row : row + 1, :, chosen], count)
            self.sides[side] = held
        self.counts = [count + (tokens if real is None else len(real[row])) for row, count in enumerate(self.counts)]
        self._seen += tokens

    def _put(self, held: Tensor, new: Tensor, count: int) -> None:
        for rank, slot, tokens in self._runs(count, count + new.shape[2]):
            held[:, :, slot : slot + tokens] = new[:, :, rank - count : rank - count + tokens]

    def _runs(self, start: int, stop: int) -> list[tuple[int, int, int]]:
        """(rank, slot, tokens) for the ranks from `start` that are held once `stop` tokens are in, oldest first."""
        recent = self.size - self.sinks
        runs = [(start, start, min(stop, self.sinks) - start)]
        rank = max(start, self.sinks, stop - recent)
        slot = self.sinks + (rank - self.sinks) % recent
        before_wrap = min(stop - rank, self.size - slot)
        runs += [(rank, slot, before_wrap), (rank + before_wrap, self.sinks, stop - rank - before_wrap)]
        return [run for run in runs if run[2] > 0]

    def ranks(self) -> Tensor:
        """(rows, size): the rank in each slot, -1 if it is empty."""
        slot, last = torch.arange(self.size), torch.tensor(self.counts)[:, None] - 1
        rank = torch.where(slot < self.sinks, slot, last - (last - slot) % (self.size - self.sinks))
        return rank.masked_fill(slot > last, -1)

    def update(self, keys: Tensor, values: Tensor) -> Pair:
        self.prepare(keys, values)
        self.write(keys, values)
        return self.tensor(0), self.tensor(1)

    def tensor(self, side: int) -> Any:
        """A copy, oldest token first. Rows that hold fewer tokens than others start with zeros."""
        if not self.sides:
            return None
        held = self.sides[side]
        if len(set(self.counts)) == 1:
            runs = self._runs(0, self.counts[0])
            return torch.cat([held[:, :, :0], *(held[:, :, slot : slot + tokens] for _, slot, tokens in runs)], 2)
        order = self.ranks().argsort()[:, None, -max(self.counts) :, None]
        return held.take_along_dim(order.to(held.device), 2)

    def span(self, tokens: int) -> tuple[int, int]:
        slots = min(self._seen + tokens, self.size)
        return slots, self._seen + tokens - slots

    def obstacle(self, length: int) -> str | None:
        if self._seen > self.size or min(self.counts) != self._seen:
            return "the window has moved on, or skips padding; use `with cache.temporary():`, or reset()"
        return None

    def truncate(self, length: int) -> None:
        self.sides = [
            torch.nn.functional.pad(side[:, :, :length], (0, 0, 0, self.size - length)) for side in self.sides
        ]
        self.counts, self._seen = [length] * self.rows, length

    def select(self, rows: Rows) -> None:
        if self.sides:
            self.sides = [rows.take(side) for side in self.sides]
            self.counts = [self.counts[pick] for pick in rows.picks]

    def detach(self) -> None:
        self.sides = [side.detach() for side in self.sides]

    def fork(self) -> "Ring":
        twin = super().fork()
        # A second alias makes the next write copy first.
        twin.sides = [side if side.requires_grad else side.detach() for side in self.sides]
        return twin

    def __getstate__(self) -> State:
        return {**vars(self), "sides": [side.detach() for side in self.sides]}

    def __copy__(self) -> "Ring":
        twin = object.__new__(Ring)
        vars(twin).update(vars(self))
        return twin

    def state(self) -> State:
        return {"sides": list(self.sides), "counts": self.counts, "seen": self._seen}

    def load(self, state: State) -> None:
        self.sides, self.counts, self._seen = state["sides"], state["counts"], state["seen"]
        if any((len(side), side.shape[2]) != (self.rows, self.size) for side in self.sides):
            raise ValueError("a ring's tensors do not have its size")
