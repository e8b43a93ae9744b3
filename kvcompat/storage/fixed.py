"""One allocation, at one address, for every batch up to a maximum. It also runs inside a compiled graph."""

import copy
from typing import Any

import torch
from torch import Tensor

from kvcompat.errors import CacheError
from kvcompat.storage.base import Pair, Rows, State, Store, allocate, bytes_of, check_heads, check_rows, heads_of

_DROPS_ASSERTIONS = torch.__version__ < "2.13"
"""Inductor leaves `_assert_async` out in torch 2.6, and keeps it in 2.13."""


class Fixed(Store):
    """Column c lives in slot c % size. Slots that hold no live token are zero: a masked NaN would still spread."""

    def __init__(self, max_rows: int | None, limit: int, window: int | None = None) -> None:
        self.max_rows, self.limit = max_rows, limit
        self.window = window if window is not None and window < limit else None
        self.size = self.window or limit
        self.sides: list[Tensor] = []
        self._seen = self._rows = 0
        # A compiled step must not depend on Python numbers, so it works on this pair, (seen, rows), and sets `_stale`.
        self.counters = torch.zeros(0)
        self._stale = False
        # Copies of the held tokens that are safe to give to autograd, while it is on.
        self._tracked: list[Tensor] | None = None

    def _sync(self) -> None:
        if self._stale and not torch.compiler.is_compiling():
            self._seen, self._rows = self.counters.tolist()
            self._stale, self._tracked = False, None

    def _count(self, seen: int, rows: int) -> None:
        if rows != self._rows:
            self.counters[1] = rows
        self.counters[0] = seen
        self._seen, self._rows = seen, rows

    @property
    def seen(self) -> Any:
        if torch.compiler.is_compiling() and self.sides:
            return self.counters[0].clone()
        self._sync()
        return self._seen

    @property
    def rows(self) -> int:
        self._sync()
        return self._rows

    @property
    def used(self) -> bool:
        return bool(self.sides)

    @property
    def filled(self) -> bool:
        return (torch.compiler.is_compiling() and self._stale) or self.rows > 0

    def offload(self) -> None:
        if self.sides and not self.sides[0].is_cpu:
            self.reserve(*(side[:, :, :0].cpu() for side in self.sides))

    @property
    def nbytes(self) -> int:
        return bytes_of(*self.sides)

    def check_batch(self, rows: int) -> None:
        if self.max_rows is not None and rows > self.max_rows:
            raise CacheError(
                f"the batch has {rows} rows, beams included, but max_batch_size is {self.max_rows}; "
                "raise it or use DynamicCache"
            )

    def reserve(self, keys: Tensor, values: Tensor) -> None:
        """Allocate for tensors like these, and keep what is held."""
        self._sync()
        old, rows = self.sides, self.max_rows or len(keys)
        self.sides = [allocate(new, rows, self.size) for new in (keys, values)]
        for side, before in enumerate(old if self._seen else []):
            self.sides[side][: self._rows] = before[: self._rows]
        self.counters = allocate(keys[:, :1, :, :1], 1, 2, torch.long).flatten().data
        if not torch.compiler.is_compiling():
            self.counters[0], self.counters[1] = self._seen, self._rows
            for tensor in (*self.sides, self.counters):
                torch._dynamo.mark_static_address(tensor)

    def _prepare(self, keys: Tensor, values: Tensor) -> None:
        self.check_batch(len(keys))
        if self.sides:
            check_heads(heads_of(*self.sides), keys, values)
        if not self.sides or len(keys) > len(self.sides[0]) or keys.device != self.sides[0].device:
            self.reserve(keys, values)

    def check_length(self, tokens: int) -> None:
        if tokens > self.limit:
            raise CacheError(
                f"the text needs {tokens} slots, but max_cache_len is {self.limit}; raise it or use DynamicCache"
            )

    def check(self, keys: Tensor, values: Tensor) -> None:
        self.check_batch(len(keys))
        self.check_length(self.seen + keys.shape[2])
        check_rows(self._rows, len(keys))
        if self.sides:
            check_heads(heads_of(*self.sides), keys, values)

    def update(self, keys: Tensor, values: Tensor, span: tuple[int, int] | None = None) -> Pair:
        """Return the (slots, first column) of `span`, by default the live tokens that the new ones can see."""
        self.check(keys, values)
        rows, tokens, seen = keys.shape[0], keys.shape[2], self._seen
        self._prepare(keys, values)
        if not seen and (keys.dtype, values.dtype) != (self.sides[0].dtype, self.sides[1].dtype):
            self.reserve(keys, values)
        if self._rows == 1 and rows > 1:
            self.select(Rows.repeated(1, rows))
        slots, first = span or self.span(tokens)
        tracking = torch.is_grad_enabled()
        if not tracking and max(seen + tokens, first + slots) <= self.size:
            for held, new in zip(self.sides, (keys, values), strict=True):
                held[:rows, :, seen : seen + tokens] = new
            self._count(seen + tokens, rows)
            self._tracked = None
            return self.sides[0][:rows, :, first : first + slots], self.sides[1][:rows, :, first : first + slots]
        joined = [torch.cat([*self._pieces(side), new], 2) for side, new in enumerate((keys, values))]
        self._write((keys, values), seen + tokens)
        self._tracked = [side[:, :, -self.size :] for side in joined] if tracking else None
        # Columns that have left the window, or lie ahead, are masked: zeros stand for them.
        margins = (0, 0, seen + tokens - joined[0].shape[2] - first, first + slots - seen - tokens)
        if margins[2] <= 0 and margins[3] == 0:
            return joined[0][:, :, -margins[2] :], joined[1][:, :, -margins[2] :]
        return torch.nn.functional.pad(joined[0], margins), torch.nn.functional.pad(joined[1], margins)

    def _pieces(self, side: int) -> list[Tensor]:
        """The held tokens, oldest first."""
        if self._tracked is not None:
            return [self._tracked[side]]
        held, oldest = self.sides[side][: self._rows], self._seen % self.size
        if self._seen <= self.size:
            return [held[:, :, : self._seen]] if self._seen else []
        return [held[:, :, oldest:], held[:, :, :oldest]]

    def _write(self, pair: Any, seen: int) -> None:
        """Store tokens that end at column `seen`."""
        rows, tokens = len(pair[0]), min(pair[0].shape[2], self.size)
        slots = torch.arange(seen - tokens, seen, device=self.sides[0].device) % self.size
        for held, new in zip(self.sides, pair, strict=True):
            held[:rows].index_copy_(2, slots, new.detach()[:, :, new.shape[2] - tokens :].to(held))
        self._count(seen, rows)

    def update_compiled(self, keys: Tensor, values: Tensor, slots: int | None, start: Tensor | None) -> Pair:
        """Return `slots` columns from the first that the window reaches, or all `limit` of them.

        `start` is the column of the new tokens, where the caller states it.
        """
        self._prepare(keys, values)
        rows, tokens, device = keys.shape[0], keys.shape[2], keys.device
        seen = self.counters[0].clone() if start is None else start
        fits = (seen + tokens <= self.limit) & ((seen == 0) | (self.counters[1] == rows))
        torch._assert_async(fits, "kvcompat: the step exceeds max_cache_len, or changes the batch without reset()")
        if _DROPS_ASSERTIONS:  # it does check indices
            seen = seen.minimum(self.counters.index_select(0, torch.where(fits, 0, 2).view(1))[0].maximum(seen))
        kept = min(tokens, self.size)
        columns = seen + torch.arange(tokens, device=device)
        target = (torch.arange(rows, device=device)[:, None], slice(None), (columns[-kept:] % self.size)[None])
        shown = []
        for held, new in zip(self.sides, (keys, values), strict=True):
            new = new.to(held.dtype)
            if self.window is not None:
                first = (seen - self.window + 1).clamp(min=0) if slots else 0
                wanted = first + torch.arange(slots or self.limit, device=device)
                fresh = new.index_select(2, (wanted - seen).clamp(0, tokens - 1))
                shown.append(torch.where((wanted < seen)[:, None], held[:rows, :, wanted % self.size], fresh))
            # A refused step writes back what was there, in case the assertion is raised after the write.
            held[target] = torch.where(fits, new[:, :, -kept:].transpose(1, 2), held[target])
            if self.window is None:
                shown.append(held[:rows, :, :slots])
        self.counters.copy_(torch.where(fits, torch.stack([seen + tokens, torch.full_like(seen, rows)]), self.counters))
        self._stale = True
        return shown[0], shown[1]

    def fill_compiled(self, keys: Tensor, values: Tensor) -> Pair:
        """The one update of a cross-attention layer, whose length is a constant of the graph."""
        self.check_length(keys.shape[2])
        self._prepare(keys, values)
        for held, new in zip(self.sides, (keys, values), strict=True):
            held[: len(new), :, : new.shape[2]] = new
        self._count(keys.shape[2], len(keys))
        return keys, values

    def span(self, tokens: int) -> tuple[int, int]:
        first = 0 if self.window is None else max(self.seen - self.window + 1, 0)
        return self.seen + tokens - first, first

    def tensor(self, side: int) -> Any:
        if not self.sides:
            return None
        self._sync()
        pieces = self._pieces(side) or [self.sides[side][:0, :, :0]]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 2)

    def assign(self, side: int, tensor: Any) -> None:
        """Only a tensor of the shape that `tensor` shows can be copied in."""
        pair = [self.tensor(0), self.tensor(1)]
        if not self.seen or not isinstance(tensor, Tensor) or tensor.shape != pair[side].shape:
            super().assign(side, tensor)
        pair[side] = tensor
        self.restore(([each.clone() for each in pair], self._seen))
        self.edited = True

    def obstacle(self, length: int) -> str | None:
        if self.seen > self.size:
            return "a sliding layer has overwritten older tokens; use `with cache.temporary():`, or a DynamicCache"
        return None

    def truncate(self, length: int) -> None:
        rows = self.rows
        for held in self.sides:
            held[:rows, :, length : self._seen] = 0
        self._tracked = [side[:, :, :length] for side in self._tracked] if self._tracked and length else None
        self._count(length, rows if length else 0)

    def reset(self) -> None:
        self.edited = False
        if self.seen:
            self.truncate(0)

    def select(self, rows: Rows) -> None:
        before, after = self.rows, len(rows.picks)
        if not before:
            return
        self.check_batch(after)
        chosen = [rows.take(held[:before, :, : self._seen]) for held in self.sides]
        if after > len(self.sides[0]):
            self.reserve(*chosen)
        for held, new in zip(self.sides, chosen, strict=True):
            held[:after, :, : self._seen] = new
            held[after:before, :, : self._seen] = 0
        self._tracked = self._tracked and [rows.take(side) for side in self._tracked]
        self._count(self._seen, after)

    def detach(self) -> None:
        self._tracked = None

    def snapshot(self) -> tuple[list[Tensor], int]:
        if not self.seen:
            return [], 0
        return self._tracked or [torch.cat(self._pieces(side), 2) for side in (0, 1)], self._seen

    def restore(self, snapshot: tuple[list[Tensor], int]) -> None:
        pair, seen = snapshot
        self.reset()
        if seen:
            self._prepare(*pair)
            self._write(pair, seen)
            self._tracked = pair if any(side.requires_grad for side in pair) else None

    def fork(self) -> "Fixed":
        return copy.deepcopy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fixed, (self.max_rows, self.limit, self.window), self.state()

    def state(self) -> State:
        pair, seen = self.snapshot()
        return {"sides": [side.detach() for side in pair], "seen": seen}

    def allocation(self) -> State:
        """The tensors themselves, for an exported graph to write to."""
        return {"allocation": list(self.sides), "counters": self.counters}

    def load(self, state: State) -> None:
        if "allocation" in state:
            self.sides, self.counters, self._stale = state["allocation"], state["counters"], bool(state["allocation"])
            return
        if state["seen"] > self.limit or any(side.shape[2] != min(state["seen"], self.size) for side in state["sides"]):
            raise ValueError("a static layer's tensors do not have its length")
        self.restore((state["sides"], state["seen"]))

    __setstate__ = load
