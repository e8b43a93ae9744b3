"""Storage that grows in place, optionally behind a body of older tokens that no longer changes."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from kvcompat.errors import CacheError
from kvcompat.storage.base import Pair, Rows, State, Store, check_heads, check_rows, heads_of, run_length
from kvcompat.storage.buffer import Buffer
from kvcompat.storage.ragged import Ragged
from kvcompat.storage.segment import Segment, join
from kvcompat.storage.shared import Prefix, Shift

ROLLBACK = 64
"""How many tokens, beyond those of the last step, a sliding layer can take back."""
WORTH_SHARING = 256
"""Below this many copied tokens, copying a prefix is faster than attending to it apart."""

G = TypeVar("G", bound="Growing")


class Growing(Store):
    """The tail, `sides`, holds the columns from `offset` on. Earlier ones are in `body`, or have left the window."""

    def __init__(self, window: int | None = None) -> None:
        self.window = window
        self.reset()

    def reset(self) -> None:
        self.sides = Buffer(), Buffer()
        self.offset = 0
        self.body: Prefix | Ragged | None = None
        self.fanout = 1
        """How many consecutive rows read each row of the body."""
        self.shift: Shift | None = None
        self.edited = False

    @property
    def seen(self) -> int:
        return self.offset + self.sides[0].length

    @property
    def rows(self) -> int:
        if self.body is not None:
            return self.body.rows * self.fanout
        keys = self.sides[0]
        return 0 if not keys.length else keys.last[0][0] if keys.last else int(keys.like.shape[0])

    @property
    def used(self) -> bool:
        return self.body is not None or self.sides[0].like is not None or self.sides[1].like is not None

    def has(self, side: int) -> bool:
        return self.body is not None or self.sides[side].like is not None

    def offload(self) -> None:
        self.flatten()
        for side in self.sides:
            if side.length and not side.like.is_cpu:
                side.assign(side.view().cpu())

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.sides, self.body) if part is not None)

    @property
    def heads(self) -> tuple[int, int, int]:
        return heads_of(self.sides[0].like, self.sides[1].like) if self.body is None else self.body.heads

    def first(self, seen: int) -> int:
        """The first column that a query after `seen` tokens can see."""
        return 0 if self.window is None else max(seen - self.window + 1, 0)

    def span(self, tokens: int) -> tuple[int, int]:
        first = self.first(self.seen)
        return self.seen + tokens - first, first

    def check(self, keys: Tensor, values: Tensor) -> None:
        if self.sides[0].length != self.sides[1].length:
            raise CacheError(
                f"a layer holds {self.sides[0].length} keys but {self.sides[1].length} values; assign both of them"
            )
        if self.rows:
            check_heads(self.heads, keys, values)
            check_rows(self.rows, keys.shape[0])

    def append(self, keys: Tensor, values: Tensor) -> None:
        last_keys, last_values = self.sides[0].last, self.sides[1].last
        steady = last_keys and last_values and last_keys[0] == keys.shape and last_values[0] == values.shape
        if not (steady and self.sides[0].length):
            self.check(keys, values)
            if self.rows == 1 and keys.shape[0] != 1:
                self.select(Rows.repeated(1, keys.shape[0]))
        if self.window is not None:
            self._forget(self.first(self.seen - ROLLBACK))
        length = self.sides[0].length
        if not length:
            self.sides = Buffer(), Buffer()
        self.sides[0].append(keys)
        try:
            self.sides[1].append(values)
        except BaseException:  # out of memory, or Ctrl-C
            self.sides[0].keep(0, length)
            raise

    def update(self, keys: Tensor, values: Tensor) -> Pair:
        first = self.first(self.seen)
        self.append(keys, values)
        return self.read(first)

    def _forget(self, before: int) -> None:
        if before > self.offset:
            for side in self.sides:
                side.keep(before - self.offset, side.length)
            self.offset, self.body, self.fanout = before, None, 1

    def segments(self, first: int = 0) -> list[Segment]:
        """The columns from `first` on, where they lie. With a `shift`, they are in its order."""
        parts = [] if self.body is None or first >= self.offset else [self.body.segment(first)]
        if self.sides[0].length:
            skip = max(first - self.offset, 0)
            keys, values = self.sides[0].view(skip), self.sides[1].view(skip)
            parts.append(Segment(keys, values, self.offset + skip - first, self.seen - first))
        return parts

    def read(self, first: int = 0) -> Pair:
        """The columns from `first` on, as one pair of tensors with a row for every row of the batch."""
        self.flatten()
        if self.body is not None:
            return self.joined(self.segments(first))
        if first < self.offset:  # saved by a release that slides, and read by one whose masks start at column 0
            keys, values = (torch.nn.functional.pad(s.view(), (0, 0, self.offset - first, 0)) for s in self.sides)
            return keys, values
        return self.sides[0].view(first - self.offset), self.sides[1].view(first - self.offset)

    def joined(self, parts: list[Segment]) -> Pair:
        keys, values = join(parts, self.rows)
        return self._in_column_order(keys), self._in_column_order(values)

    def _in_column_order(self, slots: Tensor) -> Tensor:
        if self.shift is None:
            return slots
        order = self.shift.columns(slots.shape[2]).argsort()
        return slots.take_along_dim(order[:, None, :, None].to(slots.device), 2)

    def flatten(self) -> None:
        """Give each row its own copy of a shared prefix."""
        if not isinstance(self.body, Prefix):
            return
        prefix, tails = self.body, self.sides
        sides = prefix.sides[0].fork(), prefix.sides[1].fork()
        for side, tail in zip(sides, tails, strict=True):
            if self.fanout > 1:
                side.select(Rows.repeated(prefix.rows, self.fanout))
            if tail.length:
                side.append(tail.view())
            if self.shift is not None:
                side.assign(self._in_column_order(side.view()))
        self.sides, self.offset, self.body, self.fanout, self.shift = sides, prefix.start, None, 1, None

    def tensor(self, side: int) -> Any:
        self.flatten()  # users write to what they read
        if self.body is not None:
            return self.joined(self.segments())[side]
        return self.sides[side].view(max(self.first(self.seen) - self.offset, 0))

    def assign(self, side: int, tensor: Any) -> None:
        self.flatten()
        if self.sides[0].length == self.sides[1].length and not self.edited:
            self._forget(self.first(self.seen))  # the new tensor stands for what `tensor` showed
        self.sides[side].assign(tensor)
        self.edited = True

    def obstacle(self, length: int) -> str | None:
        oldest = self.offset if self.body is None else self.body.start
        if self.window is not None and self.first(length) < oldest:
            return (
                f"a sliding layer has dropped the tokens before {oldest}; use `with cache.temporary():`, "
                "or a DynamicCache without config, which keeps them all"
            )
        return None

    def truncate(self, length: int) -> None:
        if self.shift is not None and length < self.shift.stop:
            self.flatten()
        if length >= self.offset:
            for side in self.sides:
                side.keep(0, min(length - self.offset, side.length))
        else:
            assert self.body is not None
            self.body, self.sides, self.offset = self.body.truncate(length), (Buffer(), Buffer()), length

    def select(self, rows: Rows) -> None:
        if not self.rows:
            return
        if self.body is None and self._copies(rows.picks) >= WORTH_SHARING:
            self.share()
        if self.body is not None:
            owners = [pick // self.fanout for pick in rows.picks]
            self.fanout = run_length(owners)
            if owners[:: self.fanout] != list(range(self.body.rows)):
                self.body = self.body.select(Rows.of(owners[:: self.fanout]))
        if self.shift is not None:
            self.shift = Shift(rows.take(self.shift.pads), self.shift.prefix)
        for side in self.sides:
            if side.length:
                side.select(rows)
        if self.fanout == 1:
            self.flatten()

    def _copies(self, picks: list[int]) -> int:
        """How many tokens a growing batch would copy for each row that it repeats."""
        return (run_length(picks) - 1) * self.sides[0].length if len(picks) > self.rows else 0

    def share(self) -> None:
        """Freeze the tokens so far, so that rows made by `select` read one copy of them."""
        self.body, self.offset = Prefix(self.sides, self.offset), self.seen
        self.sides = Buffer(), Buffer()

    def detach(self) -> None:
        for side in self.sides:
            side.detach()
        if self.body is not None:
            self.body = self.body.detach()

    def fork(self: G) -> G:
        twin = super().fork()
        twin.sides = self.sides[0].fork(), self.sides[1].fork()
        return twin

    def state(self) -> State:
        return {
            "keys": self.sides[0].view(),
            "values": self.sides[1].view(),
            "offset": self.offset,
            "body": None if self.body is None else self.body.state(),
            "fanout": self.fanout,
            "shift": self.shift and self.shift._asdict(),
        }

    def load(self, state: State) -> None:
        self.sides = Buffer(state["keys"]), Buffer(state["values"])
        self.offset, self.fanout, self.shift = (
            state["offset"],
            state["fanout"],
            state["shift"] and Shift(**state["shift"]),
        )
        body = state["body"]
        self.body = body and (Prefix if body["kind"] == "prefix" else Ragged).load(body)
