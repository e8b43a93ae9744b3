"""Storage from which chosen tokens can be dropped, head by head."""

from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from kvcompat.errors import CacheError
from kvcompat.storage.base import Rows, State, Store
from kvcompat.storage.buffer import Buffer
from kvcompat.storage.growing import Growing
from kvcompat.storage.ragged import Ragged
from kvcompat.storage.segment import for_rows, join, spread
from kvcompat.storage.slots import Packed, Plain, Precision

E = TypeVar("E", bound="Evicting")


class Candidates(NamedTuple):
    """All that a layer holds, as rectangles of (rows, kv_heads, slots): the body's slots, then the tail's."""

    keys: Tensor
    values: Tensor
    columns: Tensor
    """-1 in an empty slot."""
    scores: Tensor
    """From the last eviction; 0 for newer tokens."""


class Evicting(Growing):
    def __init__(self, reach: int | None = None) -> None:
        self.reach = reach
        """The model's sliding window in this layer. Masks span every column, so this is not `window`."""
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self.notes: dict[str, Buffer] = {}
        """What scorers need to know of the latest tokens, by name: their queries, or the tokens themselves."""
        self.scale = 1.0
        self.reworked = False
        """Whether the model works on the keys before it attends. It may mix heads, so all keep the same tokens."""

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(note.nbytes for note in self.notes.values())

    def note(self, name: str, latest: Tensor, most: int | None = None) -> None:
        """Add to a note, which covers the `most` latest tokens, or all since it was last dropped."""
        note = self.notes.setdefault(name, Buffer())
        note.append(latest.detach()[:, :, -most:] if most else latest.detach())
        if most and note.length > most:
            note.keep(note.length - most, note.length)

    def columns(self) -> Tensor:
        parts = []
        if isinstance(self.body, Ragged) and self.body.columns is not None:
            table = self.body.table()
            parts.append(for_rows(spread(self.body.columns, table).long().masked_fill(table < 0, -1), self.rows))
        if self.sides[0].length:
            tail = torch.arange(self.offset, self.seen, device=self.sides[0].like.device)
            parts.append(tail.expand(self.rows, self.heads[0], -1))
        slots = torch.cat(parts, 2)
        if self.shift is None:
            return slots
        columns = self.shift.columns(self.seen).to(slots.device)[:, None]
        return columns.take_along_dim(slots.clamp(min=0), 2).masked_fill(slots < 0, -1)

    def candidates(self) -> Candidates:
        keys, values = join([part.padded() for part in self.segments()], self.rows)
        columns = self.columns()
        scores = torch.zeros_like(columns, dtype=torch.float32)
        if isinstance(self.body, Ragged) and self.body.scores is not None:
            earlier = for_rows(spread(self.body.scores, self.body.table()), self.rows)
            scores[..., : earlier.shape[2]] = earlier
        return Candidates(keys, values, columns, scores)

    def evict(self, kept: Tensor, scores: Tensor | None, precision: Precision | None) -> None:
        """Move the `kept` candidates into the body, with their `scores` if given, and drop the others."""
        split = kept.shape[2] - self.sides[0].length
        fresh, counts = kept[..., split:], kept[..., split:].sum(2).tolist()
        keys, values = (side.view()[fresh] for side in self.sides)
        flat = [count for row in counts for count in row]
        if precision is not None and self.body is not None:
            precision = precision._replace(sinks=0)
        slots = Plain(keys, values) if precision is None else Packed.of(keys, values, flat, precision)
        columns = (fresh.nonzero()[:, 2] + self.offset).to(torch.int16 if self.seen <= 2**15 else torch.int32)
        body = Ragged(slots, counts, self.seen, columns)
        if isinstance(self.body, Ragged):
            table = for_rows(self.body.table(), self.rows).masked_fill(~kept[..., :split], -1)
            body = self.body.take(table, self.offset).join(body)
        self.body = replace(body, scores=None if scores is None else scores[kept])
        self.offset, self.sides, self.fanout = self.seen, (Buffer(), Buffer()), 1

    def share(self) -> None:
        """Only the compressed body is shared."""

    def tensor(self, side: int) -> Any:
        if self.body is not None:
            raise CacheError(
                "a compressed layer has no rectangle of keys and values, as each head keeps its own tokens; "
                "read kept_positions(layer), or use a DynamicCache"
            )
        return super().tensor(side)

    def assign(self, side: int, tensor: Any) -> None:
        Store.assign(self, side, tensor)

    def obstacle(self, length: int) -> str | None:
        if length < self.offset or (self.shift is not None and length < self.shift.stop):
            return f"the first {self.offset} tokens were compressed together; use `with cache.temporary():`, or reset()"
        return None

    def truncate(self, length: int) -> None:
        dropped = self.seen - length
        self.notes = {name: note for name, note in self.notes.items() if note.length > dropped}
        for note in self.notes.values():
            note.keep(0, note.length - dropped)
        super().truncate(length)

    def select(self, rows: Rows) -> None:
        for note in self.notes.values():
            note.select(rows)
        super().select(rows)
        if self.shift is not None and not self.shift.pads.any():
            self.shift = None

    def fork(self: E) -> E:
        twin = super().fork()
        twin.notes = {name: note.fork() for name, note in self.notes.items()}
        return twin

    def state(self) -> State:
        notes = {name: note.view() for name, note in self.notes.items()}
        return {**super().state(), "notes": notes, "scale": self.scale}

    def load(self, state: State) -> None:
        super().load(state)
        self.notes, self.scale = {name: Buffer(note) for name, note in state["notes"].items()}, state["scale"]
