"""`Tail`: the dense tensors at the end of a layer, to which a step appends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from kvcompat.errors import CacheError
from kvcompat.storage.tensors import HeadShape, Pair, Rows, check_heads, check_pair, check_rows

T = TypeVar("T", bound="Tail")
Commit = Callable[[], None]
"""The second half of a change. It allocates nothing, and calling it twice is the same as calling it once."""
Restore = Callable[[], "Tail"]
"""Returns a tail with the contents that a snapshot saw. It may be called many times."""

CANNOT_ASSIGN = "this cache's tensors cannot be assigned; use truncate() and update(), or a DynamicCache"
ROLLBACK = 64
"""How many tokens a sliding layer keeps beyond its window, so that drafts can be taken back."""


def despite_interrupt(commit: Commit) -> None:
    """Finish a change even if Ctrl-C arrives in the middle of it."""
    try:
        commit()
    except BaseException:
        commit()
        raise


class Tail(ABC):
    """The latest columns of one layer, with a row for each row of the batch."""

    window: int | None = None
    """The sliding window that it applies, the query's own token included."""
    can_be_sealed = False
    """Whether its first tokens can move into a span."""
    rows = 0
    offset = 0
    """The first column that it holds."""
    counts: Sequence[int] = ()
    """How many real tokens each row has seen, if the tail stores no padding."""
    seen: int
    """The column after its last: how many tokens the layer has seen, whatever was evicted."""

    def first_visible(self, seen: int) -> int:
        """The first column that a query after `seen` tokens attends to."""
        return 0 if self.window is None else max(seen - self.window + 1, 0)

    def mask_sizes(self, tokens: int) -> tuple[int, int]:
        """How many columns the next update of `tokens` returns, and the first of them."""
        seen = self.seen
        first = self.first_visible(seen)
        return seen + tokens - first, first

    def check(self, keys: Tensor, values: Tensor) -> None:
        """Refuse tensors that `append` could not take."""
        check_pair(keys, values)
        check_rows(self.rows, len(keys))
        if (heads := self.heads) is not None:
            check_heads(heads, keys, values)

    @property
    @abstractmethod
    def heads(self) -> HeadShape | None:
        """None until it has been given tensors."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def append(self, keys: Tensor, values: Tensor) -> Pair:
        """Add tokens, and return the columns of this tail that they attend to."""

    @abstractmethod
    def read(self) -> Pair:
        """The tokens that it holds, oldest first. It must hold some."""

    def has(self) -> tuple[bool, bool]:
        """Whether `shown` would give keys, and whether it would give values."""
        return (self.heads is not None,) * 2

    def shown(self) -> tuple[object, object]:
        """What users see as the layer's keys and values: None before the first update."""
        return self.read() if self.rows else (None, None)

    def assign(self, keys: object, values: object) -> None:
        """Take these in place of what `shown` returns."""
        raise CacheError(CANNOT_ASSIGN)

    def was_written_to(self) -> bool:
        """Whether a user has written to a tensor that it handed out, since the last time that this was asked."""
        return False

    def room(self, reserve: int = 0) -> Pair | None:
        """Its allocations, if a captured step may write the next token into them; their first slot is `offset`.

        With `reserve`, a tail that can grow makes room for that many tokens, and then stays where it is if it can.
        """
        return None

    def advance(self) -> None:
        """Count the token that a captured step has written into `room`."""
        raise NotImplementedError

    def allocations(self) -> Pair | None:
        """The two tensors that hold all of it, if there are such. Their versions count users' writes."""
        return None

    def relocate(self, keys: Tensor, values: Tensor) -> None:
        """Live in these copies of `allocations` from now on."""
        raise NotImplementedError

    def rollback_error(self, length: int) -> str | None:
        """Why a rollback to `length` tokens, which is above 0 and below `seen`, cannot be exact."""
        return None

    @abstractmethod
    def truncate(self, length: int) -> None: ...

    @abstractmethod
    def plan_select(self, rows: Rows) -> Commit:
        """Prepare to keep these rows. Nothing changes until the result is called."""

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def load(self, keys: Tensor, values: Tensor, seen: int, counts: list[int] | None = None) -> None:
        """Fill an empty tail with the latest of `seen` tokens, as `read` returned them, and its `counts`."""

    @abstractmethod
    def to(self, device: torch.device | None, dtype: torch.dtype | None = None) -> None: ...

    @abstractmethod
    def detach(self) -> None: ...

    @abstractmethod
    def clone(self: T) -> T:
        """The same contents, in memory that no write to this tail can reach."""

    def snapshot(self, keep: int = 0) -> Restore:
        """`keep` says that the tail is about to be cut to that many tokens, which may spare it a copy."""
        return self.clone().clone
