"""`GrowingTail`: grows in place, and never changes a tensor that it has handed out."""

import copy
import weakref

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from kvcompat.errors import CacheError
from kvcompat.storage.tail import ROLLBACK, Commit, Restore, Tail
from kvcompat.storage.tensors import HeadShape, Pair, Rows, allocate, bytes_of, head_shape, needs_grad, run_length
from kvcompat.torch_private import holders, is_traced, version

MIN_SPARE = 32


def tokens_in(tensor: object) -> int:
    """Subclasses written for the list API also store None, [] and empty tensors as keys."""
    return tensor.shape[-2] if isinstance(tensor, Tensor) and tensor.ndim > 1 else 0


class _Joined(torch.autograd.Function):
    """Tells autograd that a tensor, already in place, is `past` followed by `new`."""

    @staticmethod
    def forward(ctx: FunctionCtx, past: Tensor | None, new: Tensor, joined: list[Tensor]) -> Tensor:
        vars(ctx).update(tokens=new.shape[2], has_past=past is not None)
        return joined[0].data

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        split = grad.shape[2] - vars(ctx)["tokens"]
        return grad[:, :, :split] if vars(ctx)["has_past"] else None, grad[:, :, split:], None


class _Allocation:
    """Room for keys and values, which a tail shares with its snapshots."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values, self.capacity = keys, values, keys.shape[2]
        # Views come from these aliases, so their version counters count only users' writes, and autograd does not
        # take a view for modified when we append.
        self.key_alias, self.value_alias = keys.data, values.data
        self.claimed = 0
        """The end of all the slots that were ever handed out."""
        self.keeps_address = False
        """Whether reordering rows should leave it where it is: a captured step writes to it, or it is pinned."""
        self.tails: weakref.WeakSet[GrowingTail] = weakref.WeakSet()

    def is_free(self, slot: int, tail: "GrowingTail") -> bool:
        """Whether nobody but `tail` can see the slots from `slot` on."""
        if slot >= self.claimed:
            return True
        no_views = holders(self.keys) == holders(self.values) == 2
        return no_views and all(other is tail or other.length <= slot for other in self.tails)


class GrowingTail(Tail):
    """Its tokens are in an allocation with an eighth to spare, or in tensors that it was given and never writes to.

    With a `window` it drops the columns that no later query sees, unless `forgets` is false.
    """

    can_be_sealed = True

    def __init__(self, window: int | None = None, forgets: bool = True, offset: int = 0, rows: int = 0) -> None:
        self.window, self.forgets = window, forgets
        self._memory: _Allocation | None = None
        self._given: tuple[object, object] | None = None
        """What to hand out where views will not do: tensors that were assigned, or that carry a graph."""
        self.offset, self.seen, self.rows = offset, offset, rows
        self._accepted: object = None
        """The shapes, dtypes and device of the last append. An equal append skips validation."""
        self._writes, self._written_to = 0, False
        self._common = 1, 0
        """Each run of this many rows, the beams of a prompt, has this many first slots in common."""

    def _use(self, memory: _Allocation | None, given: tuple[object, object] | None = None) -> None:
        traced = torch.compiler.is_compiling()
        if not traced:
            self._note_writes()
            if self._memory is not None:
                self._memory.tails.discard(self)
            if memory is not None:
                memory.tails.add(self)
        self._memory, self._given = memory, given
        self._writes = 0 if traced else self._count_writes()
        self._accepted = None

    def _start_at(self, offset: int, rows: int) -> None:
        self._use(None)
        self.offset, self.seen, self.rows, self._written_to, self._common = offset, offset, rows, False, (1, 0)

    def _count_writes(self) -> int:
        watched = (self._given or ()) if self._memory is None else (self._memory.key_alias, self._memory.value_alias)
        return sum(version(each) for each in watched if isinstance(each, Tensor))

    def _note_writes(self) -> None:
        if (writes := self._count_writes()) > self._writes:
            self._writes, self._written_to, self._common = writes, True, (1, 0)

    def was_written_to(self) -> bool:
        self._note_writes()
        written_to, self._written_to = self._written_to, False
        return written_to

    def empty_at(self, column: int, rows: int) -> "GrowingTail":
        """An empty tail like this one, to follow spans that end at `column`."""
        return GrowingTail(self.window, self.forgets, column, rows)

    def after(self, column: int) -> "GrowingTail":
        """A tail like this one, with a copy of the columns from `column` on."""
        rest = self.empty_at(column, self.rows)
        if column < self.seen:
            rest.assign(*(each[:, :, column - self.offset :].clone() for each in self.read()))
        return rest

    @property
    def length(self) -> int:
        return self.seen - self.offset

    @property
    def heads(self) -> HeadShape | None:
        return head_shape(*self.read()) if self.length else None

    @property
    def nbytes(self) -> int:
        memory = self._memory
        return bytes_of(*self._given or ()) if memory is None else bytes_of(memory.keys, memory.values)

    @property
    def is_private(self) -> bool:
        """Whether no user and no snapshot can reach its memory."""
        return self._given is None and self._memory is not None and self._memory.is_free(0, self)

    def _held(self) -> tuple[object, object]:
        memory = self._memory
        if self._given is not None or memory is None:
            return self._given or (None, None)
        return memory.key_alias.narrow(2, 0, self.length), memory.value_alias.narrow(2, 0, self.length)

    def read(self) -> Pair:
        keys, values = self._held()
        if not isinstance(keys, Tensor) or not isinstance(values, Tensor) or tokens_in(keys) != tokens_in(values):
            raise CacheError(
                f"a layer holds {tokens_in(keys)} keys but {tokens_in(values)} values; assign both of them"
            )
        return keys, values

    def has(self) -> tuple[bool, bool]:
        keys, values = self._given or (self._memory,) * 2
        return keys is not None, values is not None

    def shown(self) -> tuple[object, object]:
        if self._given is None and self._memory is not None and len(self._memory.tails) > 1:
            self._move(*self.read(), self.length)  # users write to what they read
        (keys, values), skip = self._held(), self.first_visible(self.seen) - self.offset
        if skip <= 0 or tokens_in(keys) != tokens_in(values):
            return keys, values
        keys, values = self.read()
        return keys[..., skip:, :], values[..., skip:, :]

    def assign(self, keys: object, values: object) -> None:
        if self.window is not None and len({tokens_in(each) for each in self._held()}) == 1:
            self.offset = max(self.offset, self.first_visible(self.seen))  # they stand for what `shown` returned
        self._adopt(keys, values)

    def _adopt(self, keys: object, values: object) -> None:
        self._use(None, None if keys is None and values is None else (keys, values))
        self.seen, self._common = self.offset + tokens_in(keys), (1, 0)
        self.rows = keys.shape[0] if isinstance(keys, Tensor) and tokens_in(keys) else self.rows if self.offset else 0

    def load(self, keys: Tensor, values: Tensor, seen: int, counts: list[int] | None = None) -> None:
        self.offset = seen - keys.shape[2]
        self._adopt(keys, values)

    def append(self, keys: Tensor, values: Tensor) -> Pair:
        if is_traced(keys):
            return self._concatenate(keys, values)
        shape, memory, seen = keys.shape, self._memory, self.seen
        kind = shape, values.shape, keys.dtype, values.dtype, keys.device, keys.requires_grad, values.requires_grad
        start, past = seen - self.offset, None
        if kind != self._accepted or memory is None or not memory.claimed <= start <= memory.capacity - shape[2]:
            past, memory = self._make_room(keys, values)
            start = seen - self.offset
        stop = memory.claimed = start + shape[2]
        memory.keys.narrow(2, start, shape[2]).copy_(keys.detach() if kind[5] else keys)
        memory.values.narrow(2, start, shape[2]).copy_(values.detach() if kind[6] else values)
        held = memory.key_alias.narrow(2, 0, stop), memory.value_alias.narrow(2, 0, stop)
        given = None
        if (past is not None or kind[5] or kind[6]) and needs_grad(keys, values, *past or ()):
            parts = zip(past or (None, None), (keys, values), held, strict=True)
            first, second = (_Joined.apply(old, new, [whole]) for old, new, whole in parts)  # type: ignore[no-untyped-call]
            held = given = first, second
        self.seen, self.rows, self._given, self._accepted = seen + shape[2], shape[0], given, None if given else kind
        if self.window is None or (skip := start - self.window + 1) <= 0:
            return held
        return held[0][:, :, skip:], held[1][:, :, skip:]

    def _concatenate(self, keys: Tensor, values: Tensor) -> Pair:
        skip = max(self.first_visible(self.seen) - self.offset, 0)
        if self.length:
            old_keys, old_values = self.read()
            keys, values = torch.cat([old_keys, keys], 2), torch.cat([old_values, values], 2)
        drop = self._forgettable()
        self.offset += drop
        self._adopt(*((keys[:, :, drop:], values[:, :, drop:]) if drop else (keys, values)))
        return (keys[:, :, skip:], values[:, :, skip:]) if skip else (keys, values)

    def _forgettable(self) -> int:
        return max(self.first_visible(self.seen - ROLLBACK) - self.offset, 0) if self.forgets else 0

    def _make_room(self, keys: Tensor, values: Tensor) -> tuple[Pair | None, _Allocation]:
        """Validate the new tokens and find them slots. Also returns the past tokens, if they may carry a graph."""
        self.check(keys, values)
        if self._given is not None and any(map(tokens_in, self._given)):
            self.read()
        memory, length, drop = self._memory, self.length, self._forgettable()
        if not (
            memory is not None
            and length
            and length + keys.shape[2] <= memory.capacity
            and drop <= length // 4 + 2 * MIN_SPARE
            and all(_can_hold(*each) for each in ((memory.keys, keys), (memory.values, values)))
            and memory.is_free(length, self)
        ):
            memory = self._move(keys, values, length - drop + keys.shape[2], drop)
        return self.read() if self._given is not None and length else None, memory

    def _move(
        self, like_keys: Tensor, like_values: Tensor, needed: int, drop: int = 0, spare: int = MIN_SPARE
    ) -> _Allocation:
        """Copy all but the first `drop` tokens to a new allocation, which has `needed` slots and an eighth more."""
        past = [each[:, :, drop:] for each in self.read()] if self.length else []
        room, capacity = [], needed + max(needed // 8, spare)
        for like, old in zip((like_keys, like_values), past or (None, None), strict=True):
            dtype = like.dtype if old is None else torch.promote_types(old.dtype, like.dtype)
            room.append(allocate(like, like.shape[0], capacity, dtype, zeroed=False))
            room[-1][:, :, needed:] = 0  # torch.save of a view writes the whole allocation
            if old is not None:
                room[-1][:, :, : old.shape[2]] = old.detach()
        memory, has_graph = _Allocation(*room), any(old.requires_grad for old in past)
        given = [old.expand(len(like_keys), -1, -1, -1) for old in past] if has_graph else None
        memory.claimed = self.length - drop
        self._use(memory, (given[0], given[1]) if given else None)
        self.offset += drop
        self._common = (self._common[0], max(self._common[1] - drop, 0)) if self.rows == len(like_keys) else (1, 0)
        return memory

    def room(self, reserve: int = 0) -> Pair | None:
        memory, length = self._memory, self.seen - self.offset
        if memory is None or self._given is not None:
            return None
        if length + max(reserve, 1) > memory.capacity or not (length >= memory.claimed or memory.is_free(length, self)):
            if not reserve:
                return None
            drop = self._forgettable()
            memory = self._move(memory.keys, memory.values, length - drop, drop, reserve)
        memory.keeps_address |= bool(reserve)
        return memory.keys, memory.values

    def advance(self) -> None:
        assert self._memory is not None
        self.seen += 1
        self._memory.claimed = self.seen - self.offset

    def allocations(self) -> Pair | None:
        memory = self._memory
        return None if memory is None or self._given is not None else (memory.key_alias, memory.value_alias)

    def relocate(self, keys: Tensor, values: Tensor) -> None:
        memory = _Allocation(keys, values)
        memory.claimed, memory.keeps_address = self.length, True
        self._use(memory)

    def truncate(self, length: int) -> None:
        slots, memory = length - self.offset, self._memory
        if slots <= 0:
            self._start_at(length, self.rows)
            return
        if self._given is not None:
            keys, values = self.read()
            self._given = keys[..., :slots, :], values[..., :slots, :]
        self.seen, self._common = length, (self._common[0], min(self._common[1], slots))
        if memory is not None and self._given is None and memory.capacity > slots + slots // 4 + 2 * MIN_SPARE:
            self._move(memory.keys, memory.values, slots)

    def plan_select(self, rows: Rows) -> Commit:
        memory, count = self._memory, len(rows.picks)
        if not self.length:
            return lambda: self._start_at(self.offset, count)
        if memory is None or self._given is not None:
            taken = [rows.take(each) for each in self.read()]
            return lambda: self._adopt(*taken)
        self._note_writes()
        (run, common), copies = self._common, run_length(rows.picks)
        if count != self.rows or any(pick // run != row // run for row, pick in enumerate(rows.picks)):
            run, common = 1, 0
        writes: list[Pair] = []
        stays = common or (memory.keeps_address and count == self.rows)
        if stays and memory.is_free(0, self):  # beams: only the tokens after their prompt have to move
            writes = [
                (own := each[:, :, common : self.length], rows.take(own)) for each in (memory.keys, memory.values)
            ]
        else:
            with torch.inference_mode(False):
                memory = _Allocation(rows.take(memory.keys), rows.take(memory.values))
            memory.claimed = self.length

        def commit() -> None:
            for target, source in writes:
                target.copy_(source)
            if memory is not self._memory:
                self._use(memory)
            self.rows, self._common = count, (copies, self.length) if copies >= max(run, 2) else (run, common)

        return commit

    def reset(self) -> None:
        self._start_at(0, 0)

    def to(self, device: torch.device | None, dtype: torch.dtype | None = None) -> None:
        if self.length:
            held = self.read()
            keys, values = (each.to(device, dtype) for each in held)
            if keys is not held[0] or values is not held[1]:
                self._adopt(keys, values)

    def detach(self) -> None:
        if self._memory is not None:
            self._given = None
        elif self.length:
            self._adopt(*(each.detach() for each in self.read()))

    def _fork(self) -> "GrowingTail":
        """A tail in the same memory. Whichever of the two would overwrite what the other sees moves first."""
        self._note_writes()
        twin = object.__new__(GrowingTail)
        vars(twin).update(vars(self))
        if self._memory is not None:
            self._memory.tails.add(twin)
        return twin

    def clone(self) -> "GrowingTail":
        twin = self.empty_at(self.offset, self.rows)
        if self.length:
            twin.append(*self.read())
        else:
            twin._given = copy.copy(self._given)
        self._note_writes()
        twin._written_to = self._written_to
        return twin

    def snapshot(self, keep: int = 0) -> Restore:
        kept = self._fork()
        if self.window or self._given or not 0 < self.seen - keep < keep - self.offset:
            return kept._fork
        # Copy the short end that is about to be overwritten, so that the long start can stay where it is.
        end, kept.seen, kept._common = [each[:, :, keep - self.offset :].clone() for each in self.read()], keep, (1, 0)

        def restore() -> Tail:
            tail = kept._fork()
            tail.append(*end)
            return tail

        return restore

    def __reduce__(self) -> tuple[object, ...]:
        held = [each.detach().clone() if isinstance(each, Tensor) else each for each in self._held()]
        return GrowingTail, (self.window, self.forgets, self.offset, self.rows), held

    def __setstate__(self, held: list[object]) -> None:
        self._adopt(*held)


def _can_hold(room: Tensor, new: Tensor) -> bool:
    same_place = len(room) == len(new) and room.device == new.device
    return same_place and torch.promote_types(room.dtype, new.dtype) == room.dtype
