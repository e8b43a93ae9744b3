"""One tensor that grows in place along its tokens, and never changes what it has handed out."""

import copy
from typing import Any

import torch
from torch import Tensor

from kvcompat.storage.base import Rows, allocate, bytes_of, holders, needs_grad, run_length

MIN_SPARE = 32


class _Joined(torch.autograd.Function):
    """Tells autograd that a tensor, already in place, is `past` followed by `new`."""

    @staticmethod
    def forward(ctx: Any, past: Tensor | None, new: Tensor, joined: list[Tensor]) -> Tensor:
        ctx.sizes = [joined[0].shape[2] - new.shape[2], new.shape[2]]
        return joined[0].data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        past, new = grad.split(ctx.sizes, 2)  # type: ignore[no-untyped-call]
        return past if ctx.needs_input_grad[0] else None, new, None


def _is_traced(tensor: Tensor) -> bool:
    """Tracers and function transforms cannot follow a write through an alias."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or torch._C._get_tracing_state() is not None
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


class Buffer:
    """The tokens live in slots `_start` to `_start + length` of an allocation, or in a tensor that a user assigned."""

    def __init__(self, tensor: Any = None) -> None:
        self.assign(tensor)

    def assign(self, tensor: Any) -> None:
        """Adopt `tensor` without writing to it, ever. Subclasses of the list API also store placeholders here."""
        # The tensor to hand out, where a plain view will not do: it was assigned, or it carries a graph.
        self._given = tensor
        self.length: int = tensor.shape[-2] if isinstance(tensor, Tensor) and tensor.ndim > 1 else 0
        self._start = 0
        self._alike = 1, 0
        """Each run of this many rows, the beams of a prompt, has this many first tokens in common."""
        self.last: tuple[torch.Size, torch.dtype, torch.device] | None = None
        """What the latest tokens were like, until the rows or the allocation change: more of the same surely fit."""
        # Two aliases of the allocation. Views come from the second, so that writes to the first do not raise the
        # version counter by which autograd would take those views for modified.
        self._aliases: tuple[Tensor, Tensor] | None = None
        # The end of all that was ever handed out of the allocation, shared with forks.
        self._claimed = [0]

    @property
    def like(self) -> Any:
        """Something with the rows, heads, width, dtype and device of the contents."""
        return self._given if self._aliases is None else self._aliases[0]

    @property
    def nbytes(self) -> int:
        return bytes_of(self.like)

    def view(self, skip: int = 0) -> Any:
        if self._given is not None or self._aliases is None:
            return self._given[..., skip:, :] if skip else self._given
        return self._aliases[1].narrow(2, self._start + skip, self.length - skip)

    def append(self, new: Tensor) -> None:
        if _is_traced(new):
            self.assign(torch.cat([self.view(), new], 2) if self.length else new)
            return
        past, like = self._given if self.length else None, (new.shape, new.dtype, new.device)
        tokens = like[0][2]
        if not (self._has_room(tokens) and (like == self.last or self._can_hold(new))):
            self._move(new, self.length + tokens)
        self.last = like
        assert self._aliases is not None
        end = self._start + self.length
        self._claimed[0] = end + tokens
        self._aliases[0].narrow(2, end, tokens).copy_(new.detach() if new.requires_grad else new)
        self.length, self._given = self.length + tokens, None
        if (past is not None or new.requires_grad) and needs_grad(past, new):
            self._given = _Joined.apply(past, new, [self.view()])  # type: ignore[no-untyped-call]

    def _has_room(self, tokens: int) -> bool:
        end = self._start + self.length
        if self._aliases is None or end + tokens > self._slots:
            return False
        return end >= self._claimed[0] or holders(self._aliases[0]) == len(self._aliases)

    def _can_hold(self, new: Tensor) -> bool:
        data = self.like
        return bool(data.device == new.device and torch.promote_types(data.dtype, new.dtype) == data.dtype)

    def _move(self, like: Tensor, needed: int) -> None:
        """Copy the tokens to a new allocation, which has `needed` slots and an eighth more."""
        old = self.view().detach() if self.length else None
        dtype = like.dtype if old is None else torch.promote_types(old.dtype, like.dtype)
        data = allocate(like, like.shape[0], needed + max(needed // 8, MIN_SPARE), dtype, zeroed=False)
        data[:, :, needed:] = 0  # torch.save of a view writes the whole allocation
        if old is not None:
            data[:, :, : self.length] = old
        self._alike = self._still_alike()
        self._own(data, 0)

    def _own(self, data: Tensor, start: int) -> None:
        self._aliases, self._start, self._claimed = (data, data.data), start, [start + self.length]
        self._slots: int = data.shape[2]
        self.last = None

    def keep(self, start: int, stop: int) -> None:
        """Drop the tokens outside this range, and give memory back if much is left unused."""
        if isinstance(self._given, Tensor) and self.length:
            self._given = self._given[..., start:stop, :]
        self._start, self.length = self._start + start, stop - start
        self._alike = self._alike[0], max(min(self._alike[1], stop) - start, 0)
        if self._aliases is None or self._given is not None:
            return
        if self._aliases[0].shape[2] > self.length + self.length // 4 + 2 * MIN_SPARE:
            self._move(self._aliases[0], self.length)

    def select(self, rows: Rows) -> None:
        if self._aliases is None or self._given is not None:
            if isinstance(self._given, Tensor) and self._given.ndim > 1:
                self.assign(rows.take(self._given))
            return
        data, (run, alike) = self._aliases[0], self._still_alike()
        if len(rows.picks) != len(data) or any(pick // run != row // run for row, pick in enumerate(rows.picks)):
            run, alike = 1, 0
        if alike and holders(data) == len(self._aliases):
            tails = data[:, :, self._start + alike : self._start + self.length]
            tails.copy_(rows.take(tails))
        else:
            with torch.inference_mode(False):
                self._own(rows.take(data), self._start)
        copies = run_length(rows.picks)
        self._alike = (copies, self.length) if copies >= max(run, 2) else (run, alike)

    def _still_alike(self) -> tuple[int, int]:
        """A user who writes to a tensor that we handed out may make the rows differ."""
        untouched = self._aliases is not None and self._aliases[1]._version == 0
        return self._alike if untouched else (1, 0)

    def detach(self) -> None:
        if self._aliases is not None:
            self._given = None
        elif isinstance(self._given, Tensor):
            self._given = self._given.detach()

    def fork(self) -> "Buffer":
        twin = copy.copy(self)
        if self._aliases is not None:
            data = self._aliases[0]
            if holders(data) == len(self._aliases):  # so whichever of the two appends first does so in place
                self._claimed[0] = self._start + self.length
            twin._aliases = data.data, data.data
            twin._alike = self._alike = 1, 0  # neither would notice a write through the other
        return twin

    def __copy__(self) -> "Buffer":
        twin = object.__new__(Buffer)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Buffer":
        tokens = self.view()
        if not isinstance(tokens, Tensor) or tokens.ndim != 4:
            return Buffer(copy.deepcopy(tokens, memo))
        twin = Buffer()
        twin.append(tokens.detach())
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        tokens = self.view()
        return Buffer, (tokens.detach().clone() if isinstance(tokens, Tensor) else tokens,)
