"""`RollingTail`: a fixed number of slots for each row's first tokens, the sinks, and its latest ones."""

import torch
from torch import Tensor

from kvcompat.storage.tail import Commit, Tail, despite_interrupt
from kvcompat.storage.tensors import HeadShape, Pair, Rows, allocate, bytes_of, head_shape, needs_grad
from kvcompat.torch_private import holders


class RollingTail(Tail):
    """Padding is not stored, so a slot follows from a token's *position*: its index among its row's real tokens."""

    def __init__(self, size: int, sinks: int) -> None:
        self.size, self.sinks = size, sinks
        self.reset()

    def reset(self) -> None:
        self.memory: list[Tensor] = []
        """The keys and the values, as they lie in the ring."""
        self.counts: list[int] = []
        """How many real tokens each row has seen."""
        self.seen = self.rows = 0

    @property
    def heads(self) -> HeadShape | None:
        return head_shape(*self.memory) if self.memory else None

    @property
    def nbytes(self) -> int:
        return bytes_of(*self.memory)

    def prepare(self, keys: Tensor, values: Tensor) -> None:
        """Check the new tokens, and make room for their rows."""
        if self.memory and keys.device == self.memory[0].device:
            rows, heads, _, key_width = self.memory[0].shape
            if (keys.shape, values.shape) == ((rows, heads, 1, key_width), (rows, heads, 1, self.memory[1].shape[3])):
                return
        self.check(keys, values)
        if not self.memory:
            memory = [allocate(new, len(new), self.size) for new in (keys, values)]
            self.memory, self.counts, self.rows = memory, [0] * len(keys), len(keys)
        if self.rows != len(keys):
            self.plan_select(Rows.repeated(1, len(keys)))()
        if self.memory[0].device != keys.device:
            self.to(keys.device)

    def write(self, keys: Tensor, values: Tensor, real: list[list[int]] | None = None) -> None:
        """Add prepared tokens. `real` lists each row's tokens that are not padding; None means all."""
        tokens, before, seen, memory = keys.shape[2], self.counts, self.seen, []
        for held, new in zip(self.memory, (keys, values), strict=True):
            if torch.is_grad_enabled() and needs_grad(held, new):
                held = held.clone()
            elif held.requires_grad or holders(held) > 1 or held.is_inference():
                held = allocate(held, len(held), self.size, zeroed=False).copy_(held.detach())
            memory.append(held)
        is_even, first, sinks = real is None and len(set(before)) == 1, before[0], self.sinks
        if is_even:
            counts = [first + tokens] * len(before)
        else:
            counts = [count + (tokens if real is None else len(real[row])) for row, count in enumerate(before)]

        def commit() -> None:
            for held, new in zip(memory, (keys, values), strict=True):
                if is_even and tokens == 1:
                    slot = first if first < sinks else sinks + (first - sinks) % (self.size - sinks)
                    held.narrow(2, slot, 1).copy_(new)
                elif is_even:
                    self._put(held, new, first)
                else:
                    for row, count in enumerate(before):
                        own = new[row : row + 1, :, slice(None) if real is None else real[row]]
                        self._put(held[row : row + 1], own, count)
            self.memory, self.counts, self.seen = memory, counts, seen + tokens

        despite_interrupt(commit)

    def _put(self, held: Tensor, new: Tensor, count: int) -> None:
        for position, slot, tokens in self._runs(count, count + new.shape[2]):
            held[:, :, slot : slot + tokens] = new[:, :, position - count : position - count + tokens]

    def _runs(self, start: int, stop: int) -> list[tuple[int, int, int]]:
        """(position, slot, tokens) for the positions from `start` that stay once `stop` are in, oldest first."""
        recent = self.size - self.sinks
        runs = [(start, start, min(stop, self.sinks) - start)]
        position = max(start, self.sinks, stop - recent)
        slot = self.sinks + (position - self.sinks) % recent
        before_wrap = min(stop - position, self.size - slot)
        runs += [(position, slot, before_wrap), (position + before_wrap, self.sinks, stop - position - before_wrap)]
        return [run for run in runs if run[2] > 0]

    def positions(self) -> Tensor:
        """(rows, size): the position in each slot, -1 if it is empty."""
        slot, last = torch.arange(self.size), torch.tensor(self.counts)[:, None] - 1
        position = torch.where(slot < self.sinks, slot, last - (last - slot) % (self.size - self.sinks))
        return position.masked_fill(slot > last, -1)

    def append(self, keys: Tensor, values: Tensor) -> Pair:
        self.prepare(keys, values)
        self.write(keys, values)
        return self.read()

    def read(self) -> Pair:
        """A copy. Rows that hold fewer tokens than others start with zeros."""
        order = self.positions().argsort(stable=True)[:, None, self.size - min(max(self.counts), self.size) :, None]
        keys, values = (held.take_along_dim(order.to(held.device), 2) for held in self.memory)
        return keys, values

    def load(self, keys: Tensor, values: Tensor, seen: int, counts: list[int] | None = None) -> None:
        self.counts, self.seen, self.rows = counts or [seen] * len(keys), seen, len(keys)
        slots = self.positions().argsort(stable=True).argsort()[:, None, :, None].to(keys.device)
        margins = (0, 0, self.size - keys.shape[2], 0)
        self.memory = [torch.nn.functional.pad(each, margins).take_along_dim(slots, 2) for each in (keys, values)]

    def mask_sizes(self, tokens: int) -> tuple[int, int]:
        slots = min(self.seen + tokens, self.size)
        return slots, self.seen + tokens - slots

    def rollback_error(self, length: int) -> str | None:
        if self.seen > self.size or min(self.counts) != self.seen:
            return "the window has moved on, or skips padding; use `with cache.temporary():`, or reset()"
        return None

    def truncate(self, length: int) -> None:
        memory = [torch.nn.functional.pad(held[:, :, :length], (0, 0, 0, self.size - length)) for held in self.memory]
        self.memory, self.counts, self.seen = memory, [length] * self.rows, length

    def plan_select(self, rows: Rows) -> Commit:
        memory, counts = [rows.take(held) for held in self.memory], [self.counts[pick] for pick in rows.picks]
        return lambda: vars(self).update(memory=memory, counts=counts, rows=len(counts))

    def to(self, device: torch.device | None, dtype: torch.dtype | None = None) -> None:
        self.memory = [held.to(device, dtype) for held in self.memory]

    def detach(self) -> None:
        self.memory = [held.detach() for held in self.memory]

    def clone(self) -> "RollingTail":
        """The two share their memory through aliases, which makes the next write of either copy it first."""
        twin = RollingTail(self.size, self.sinks)
        vars(twin).update(vars(self), memory=[held if held.requires_grad else held.detach() for held in self.memory])
        return twin

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "memory": [held.detach() for held in self.memory]}
