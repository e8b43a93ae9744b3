"""Storage that keeps every token: the newest as they are, and the others in a few bits."""

from typing import Any

import torch
from torch import Tensor

from kvcompat.storage.base import Pair, Rows, State, Store
from kvcompat.storage.buffer import Buffer
from kvcompat.storage.growing import Growing
from kvcompat.storage.ragged import Ragged
from kvcompat.storage.slots import Packed, Precision


class Quantized(Growing):
    """Groups are counted from the end of the first chunk, so that left padding does not move them."""

    def __init__(self, precision: Precision, residual: int, window: int | None = None) -> None:
        self.precision, self.residual = precision, residual
        super().__init__(window)

    def reset(self) -> None:
        super().reset()
        self.phase = 0
        """Groups end at the columns that leave this remainder."""
        self.padding: Tensor | None = None
        """How many columns of left padding each row has."""

    def update(self, keys: Tensor, values: Tensor) -> Pair:
        held = super().update(keys, values)
        self.settle(keys.shape[2])
        return held

    def settle(self, tokens: int) -> None:
        """After a step of `tokens` has read them, quantise the whole groups that have left the residual."""
        group = self.precision.tokens
        if self.seen == tokens:
            self.phase = (tokens - self.residual) % group
        stop = self.seen - self.residual
        stop -= (stop - self.phase) % group
        if stop <= self.offset:
            return
        if self.fanout > 1:
            assert self.body is not None
            self.body, self.fanout = self.body.select(Rows.repeated(self.body.rows, self.fanout)), 1
        count = stop - self.offset
        keys, values = (side.view()[:, :, :count] for side in self.sides)
        if self.padding is not None:  # padding takes the key of the row's first token, to stay out of the ranges
            first = (self.padding.to(keys.device) - self.offset).clamp(0, count - 1)
            source = torch.arange(count, device=keys.device).maximum(first[:, None])
            keys = keys.take_along_dim(source[:, None, :, None], 2)
        rows, heads = keys.shape[:2]
        packed = Packed.of(keys.flatten(0, 2), values.flatten(0, 2), [count] * (rows * heads), self.precision)
        body = Ragged(packed, [[count] * heads] * rows, stop)
        self.body = self.body.join(body) if isinstance(self.body, Ragged) else body
        self.sides = Buffer(self.sides[0].view(count).clone()), Buffer(self.sides[1].view(count).clone())
        self.offset = stop

    def _forget(self, before: int) -> None:
        """Sliding layers keep their quantised past, so that any rollback works."""

    def share(self) -> None:
        """Only the quantised body is shared."""

    def select(self, rows: Rows) -> None:
        if self.padding is not None:
            self.padding = rows.take(self.padding)
        super().select(rows)

    def assign(self, side: int, tensor: Any) -> None:
        Store.assign(self, side, tensor)

    def state(self) -> State:
        return {**super().state(), "phase": self.phase, "padding": self.padding}

    def load(self, state: State) -> None:
        super().load(state)
        self.phase, self.padding = state["phase"], state["padding"]
