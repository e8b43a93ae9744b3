"""`FixedTail`: one allocation, at one address, for every batch up to a maximum. It also runs in a compiled graph."""

import torch
from torch import Tensor

from kvcompat import torch_private
from kvcompat.errors import CacheError
from kvcompat.storage.tail import ROLLBACK, Commit, Restore, Tail, despite_interrupt
from kvcompat.storage.tensors import HeadShape, Pair, Rows, allocate, bytes_of, check_heads, check_rows, head_shape


def check_capacity(max_rows: int | None, limit: int, rows: int, tokens: int) -> None:
    if max_rows is not None and rows > max_rows:
        raise CacheError(
            f"the batch has {rows} rows, beams included, but max_batch_size is {max_rows}; raise it or use DynamicCache"
        )
    if tokens > limit:
        raise CacheError(f"the text needs {tokens} slots, but max_cache_len is {limit}; raise it or use DynamicCache")


class FixedTail(Tail):
    """Column c lives in slot c % size. Slots that hold no live token are zero, since a masked NaN would spread."""

    def __init__(self, max_rows: int | None, limit: int, window: int | None = None) -> None:
        self.max_rows, self.limit = max_rows, limit
        self.window = window if window is not None and window < limit else None
        self.size = self.window or limit
        self.memory: list[Tensor] = []
        """The allocations of the keys and of the values."""
        self.length = torch.zeros((), dtype=torch.long, device="cpu")
        """`seen` on the device. A compiled step must not depend on Python numbers, so it advances only this."""
        self.length_is_newer = False
        self._seen = self._first_valid = self._writes = 0
        self._aliases: list[Tensor] = []
        """Views come from these, so that their version counters count only users' writes."""
        self._accepted: object = None
        """The shapes, dtypes and device of the last append. An equal append skips validation."""
        self._with_graph: list[Tensor] | None = None
        """Copies of the held tokens that are safe to give to autograd, while it is on."""
        self._overwritten: list[Tensor] | None = None
        """The latest tokens that the last step pushed out of the window, if it had several and so may be drafts."""

    @property
    def seen(self) -> int:
        if torch.compiler.is_compiling():
            return self.length.clone() if self.memory else 0  # type: ignore[return-value]
        if self.length_is_newer:
            seen = int(self.length)
            if seen != self._seen:
                self._seen, self._with_graph, self._overwritten = seen, None, None
            self.length_is_newer = False
        return self._seen

    @seen.setter
    def seen(self, seen: int) -> None:
        self.length.fill_(seen)
        self._seen, self.length_is_newer = seen, False

    @property
    def offset(self) -> int:  # type: ignore[override]
        return max(self.seen - self.size, self._first_valid)

    @property
    def heads(self) -> HeadShape | None:
        return head_shape(*self.memory) if self.memory else None

    @property
    def nbytes(self) -> int:
        return bytes_of(*self.memory, *self._overwritten or ())

    def check(self, keys: Tensor, values: Tensor) -> None:
        super().check(keys, values)
        check_capacity(self.max_rows, self.limit, len(keys), self.seen + keys.shape[2])

    def reserve(self, keys: Tensor, values: Tensor) -> None:
        """Allocate for tensors like these, and keep what is held."""
        memory = [allocate(new, self.max_rows or max(len(keys), self.rows), self.size) for new in (keys, values)]
        for new, old in zip(memory, self.memory if self.rows else (), strict=False):
            new[: self.rows] = old[: self.rows]
        length = allocate(keys[:, :1, :, :1], 1, 1, torch.long).view(()).data.copy_(self.length)
        self.use(memory, length)
        for tensor in () if torch.compiler.is_compiling() else (*memory, length):
            torch_private.mark_static_address(tensor)

    def use(self, memory: list[Tensor], length: Tensor) -> None:
        """Hold the tokens in these tensors from now on."""
        self.memory, self.length, self._aliases, self._accepted = memory, length, [], None

    def _prepare(self, keys: Tensor, values: Tensor) -> None:
        """Allocate anew if the tensors need it, and give a single row to each of theirs."""
        pairs = list(zip(self.memory, (keys, values), strict=False))
        dtypes = [torch.promote_types(old.dtype, new.dtype) if self.rows else new.dtype for old, new in pairs]
        if not pairs:
            self.reserve(keys, values)
        elif (
            len(keys) > len(self.memory[0])
            or keys.device != self.memory[0].device
            or dtypes != [old.dtype for old in self.memory]
        ):
            self.reserve(keys[:, :, :0].to(dtypes[0]), values[:, :, :0].to(dtypes[1]))
        if self.rows == 1 and len(keys) > 1:
            for held in self.memory:
                held[1 : len(keys)] = held[:1]
            self._with_graph = self._with_graph and [each.expand(len(keys), -1, -1, -1) for each in self._with_graph]
            self.rows, self._overwritten = len(keys), None

    def _views(self) -> list[Tensor]:
        if not self._aliases:
            self._aliases, self._writes = [held.data for held in self.memory], 0
        return self._aliases

    def was_written_to(self) -> bool:
        before, self._writes = self._writes, sum(map(torch_private.version, self._aliases))
        return self._writes > before

    def append(self, keys: Tensor, values: Tensor, columns: tuple[int, int] | None = None) -> Pair:
        """`columns` says how many to return, and the first, if not the live ones that the new tokens attend to."""
        shape, seen = keys.shape, self.seen if self.length_is_newer else self._seen
        kind = shape, values.shape, keys.dtype, values.dtype, keys.device, self.rows
        if kind != self._accepted or seen + shape[2] > self.limit:
            self.check(keys, values)
            self._prepare(keys, values)
            self._accepted = kind
        rows, stop = shape[0], seen + shape[2]
        count, first = columns or ((stop, 0) if self.window is None else self.mask_sizes(shape[2]))
        if not torch.is_grad_enabled() and stop <= self.size and first + count <= self.size:
            self.memory[0][:rows, :, seen:stop] = keys
            self.memory[1][:rows, :, seen:stop] = values
            self.length.fill_(stop)
            self._seen, self.rows, self._with_graph = stop, rows, None
            held_keys, held_values = self._aliases or self._views()
            return held_keys[:rows, :, first : first + count], held_values[:rows, :, first : first + count]
        joined = [torch.cat([*old, new], 2) for old, new in zip(self._pieces(), (keys, values), strict=True)]
        lost = slice(-self.size - ROLLBACK, -self.size)
        drafts = [each[:, :, lost].detach().clone() for each in joined] if shape[2] > 1 and stop > self.size else None
        with_graph = [each[:, :, -self.size :] for each in joined] if torch.is_grad_enabled() else None

        def commit() -> None:
            self._write(keys, values, stop)
            self._with_graph, self._overwritten = with_graph, drafts

        despite_interrupt(commit)
        # Columns that have left the window, or lie ahead, are masked: zeros stand for them.
        margins = (0, 0, stop - joined[0].shape[2] - first, first + count - stop)
        if margins[2] <= 0 and margins[3] == 0:
            return joined[0][:, :, -margins[2] :], joined[1][:, :, -margins[2] :]
        return torch.nn.functional.pad(joined[0], margins), torch.nn.functional.pad(joined[1], margins)

    def _pieces(self) -> list[list[Tensor]]:
        """The held keys, and the held values, each in up to two pieces, oldest first."""
        seen, offset = self.seen, self.offset
        if self._with_graph is not None:
            return [[each] for each in self._with_graph]
        start = offset % self.size
        runs = [slice(start, min(start + seen - offset, self.size)), slice(0, start + seen - offset - self.size)]
        return [[held[: self.rows, :, run] for run in runs if run.stop > run.start] for held in self._views()]

    def _write(self, keys: Tensor, values: Tensor, seen: int) -> None:
        """Store tokens that end at the column `seen`."""
        rows, tokens = len(keys), min(keys.shape[2], self.size)
        slots = torch.arange(seen - tokens, seen, device=self.length.device) % self.size
        for held, new in zip(self.memory, (keys, values), strict=True):
            held[:rows].index_copy_(2, slots, new.detach()[:, :, new.shape[2] - tokens :].to(held))
        self.seen, self.rows = seen, rows

    def append_compiled(self, keys: Tensor, values: Tensor, count: int | None, start: Tensor | None) -> Pair:
        """`append` inside a graph. It returns `count` columns from the first in the window, or else all `limit`.

        `start` is the column of the new tokens, where the caller states it.
        """
        rows, tokens, device = keys.shape[0], keys.shape[2], keys.device
        self._check_compiled(keys, values)
        seen = self.length.clone() if start is None else start
        fits = seen + tokens <= self.limit
        torch_private.assert_in_graph(fits, "kvcompat: the step exceeds max_cache_len")
        if not torch_private.KEEPS_ASSERTIONS:  # an index out of range does fail
            seen = seen.minimum(self.length.view(1).index_select(0, (~fits).long().view(1))[0].maximum(seen))
        kept = min(tokens, self.size)
        columns = seen + torch.arange(tokens, device=device)
        target = (torch.arange(rows, device=device)[:, None], slice(None), (columns[-kept:] % self.size)[None])
        shown = []
        for held, new in zip(self.memory, (keys, values), strict=True):
            new = new.to(held.dtype)
            if self.window is not None:
                first = (seen - self.window + 1).clamp(min=0) if count else 0
                wanted = first + torch.arange(count or self.limit, device=device)
                fresh = new.index_select(2, (wanted - seen).clamp(0, tokens - 1))
                shown.append(torch.where((wanted < seen)[:, None], held[:rows, :, wanted % self.size], fresh))
            # A refused step writes back what was there, in case the assertion is raised after the write.
            held[target] = torch.where(fits, new[:, :, -kept:].transpose(1, 2), held[target])
            if self.window is None:
                shown.append(held[:rows, :, :count])
        self.length.copy_(torch.where(fits, seen + tokens, self.length))
        self.length_is_newer, self.rows = True, rows
        return shown[0], shown[1]

    def fill_compiled(self, keys: Tensor, values: Tensor) -> Pair:
        """The one update of a cross-attention layer inside a graph, where its length is a constant."""
        self._check_compiled(keys, values)
        for held, new in zip(self.memory, (keys, values), strict=True):
            held[: len(new), :, : new.shape[2]] = new
        self.seen, self.rows = keys.shape[2], len(keys)
        return keys, values

    def _check_compiled(self, keys: Tensor, values: Tensor) -> None:
        check_capacity(self.max_rows, self.limit, len(keys), keys.shape[2])
        check_rows(self.rows, len(keys))
        if self.memory:
            check_heads(head_shape(*self.memory), keys, values)
        self._prepare(keys, values)

    def read(self) -> Pair:
        if torch.compiler.is_compiling():  # only cross-attention reads inside a graph, and its length is a constant
            return self.memory[0][: self.rows, :, : self._seen], self.memory[1][: self.rows, :, : self._seen]
        keys, values = (pieces[0] if len(pieces) == 1 else torch.cat(pieces, 2) for pieces in self._pieces())
        return keys, values

    def shown(self) -> tuple[object, object]:
        """An empty tail shows its whole allocation, which an exported module registers as its buffers."""
        if self.rows and (torch.compiler.is_compiling() or self.seen):
            return self.read()
        return (self.memory[0], self.memory[1]) if self.memory else (None, None)

    def assign(self, keys: object, values: object) -> None:
        """Only tensors of the shapes that `shown` returns can be copied in."""
        pair = [each.clone() for each in (keys, values) if isinstance(each, Tensor)]
        if not self.seen or [each.shape for each in pair] != [each.shape for each in self.read()]:
            super().assign(keys, values)
        self.load(pair[0], pair[1], self.seen)

    def load(self, keys: Tensor, values: Tensor, seen: int, counts: list[int] | None = None) -> None:
        check_capacity(self.max_rows, self.limit, len(keys), seen)

        def commit() -> None:
            self.reset()
            self._prepare(keys, values)
            self._write(keys, values, seen)
            self._first_valid = seen - keys.shape[2]
            has_graph = keys.requires_grad or values.requires_grad
            self._with_graph = [keys[:, :, -self.size :], values[:, :, -self.size :]] if has_graph else None

        despite_interrupt(commit)

    def room(self, reserve: int = 0) -> Pair | None:
        is_plain = self.rows and self._with_graph is None and not self._first_valid
        return (self.memory[0], self.memory[1]) if is_plain and self.seen < self.size else None

    def advance(self) -> None:
        self.seen = self._seen + 1

    def allocations(self) -> Pair | None:
        if not self.memory or self._with_graph is not None or self._overwritten is not None:
            return None
        keys, values = self._views()
        return keys, values

    def relocate(self, keys: Tensor, values: Tensor) -> None:
        with torch.inference_mode(False):
            self.use([keys, values], torch.full((), self.seen, device=keys.device))

    def rollback_error(self, length: int) -> str | None:
        if self.first_visible(length) < self.offset - (self._overwritten[0].shape[2] if self._overwritten else 0):
            return "a sliding layer has overwritten older tokens; use `with cache.temporary():`, or a DynamicCache"
        return None

    def truncate(self, length: int) -> None:
        seen = self.seen
        if self.offset and length:
            pieces = zip(self._overwritten or (), self.read(), strict=False)
            held = [torch.cat(each, 2) for each in pieces] or [each.clone() for each in self.read()]
            self.load(held[0][:, :, : length - seen], held[1][:, :, : length - seen], length)
            return
        for each in self.memory:
            each[: self.rows, :, length:seen] = 0
        self._with_graph = [each[:, :, :length] for each in self._with_graph] if self._with_graph and length else None
        self.seen, self.rows, self._first_valid, self._overwritten = length, self.rows if length else 0, 0, None

    def reset(self) -> None:
        if self.rows:
            self.truncate(0)

    def plan_select(self, rows: Rows) -> Commit:
        before, after, seen = self.rows, len(rows.picks), self.seen
        check_capacity(self.max_rows, self.limit, after, 0)
        chosen = [rows.take(held[:before, :, :seen]) for held in self.memory]
        extras = [pair and [rows.take(each) for each in pair] for pair in (self._with_graph, self._overwritten)]
        if after > len(self.memory[0]):
            self.reserve(*chosen)

        def commit() -> None:
            for held, new in zip(self.memory, chosen, strict=True):
                held[:after, :, :seen] = new
                held[after:before, :, :seen] = 0
            self.rows, (self._with_graph, self._overwritten) = after, extras

        return commit

    def to(self, device: torch.device | None, dtype: torch.dtype | None = None) -> None:
        like = [held[:, :, :0].to(device, dtype) for held in self.memory]
        if [(each.device, each.dtype) for each in like] != [(each.device, each.dtype) for each in self.memory]:
            self.reserve(*like)
            self._with_graph, self._overwritten = (
                pair and [each.to(device, dtype) for each in pair] for pair in (self._with_graph, self._overwritten)
            )

    def detach(self) -> None:
        self._with_graph = None

    def _contents(self) -> tuple[Tensor, Tensor, int] | None:
        if not self.seen:
            return None
        keys, values = self._with_graph or (torch.cat(pieces, 2) for pieces in self._pieces())
        return keys, values, self.seen

    def clone(self) -> "FixedTail":
        twin = FixedTail(self.max_rows, self.limit, self.window)
        if self.seen:
            twin.load(*self.read(), self.seen)
        return twin

    def snapshot(self, keep: int = 0) -> Restore:
        contents = self._contents()

        def restore() -> Tail:
            if contents is None:
                self.reset()
            else:
                self.load(*contents)
            return self

        return restore

    def __reduce__(self) -> tuple[object, ...]:
        contents = self._contents()
        held = contents and (contents[0].detach(), contents[1].detach(), contents[2])
        return FixedTail, (self.max_rows, self.limit, self.window), held

    def __setstate__(self, held: tuple[Tensor, Tensor, int]) -> None:
        self.load(*held)
