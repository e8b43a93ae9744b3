"""Which tokens a cache was computed from, so that `generate` can reuse what a new prompt shares with them."""

import copy
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from kvcompat.storage.base import Rows, State

PAD = -1
UNKNOWN = -2
"""A token that was computed from more than its id, or out of our sight. It matches nothing."""
GIVEN = -3
"""A token whose keys the user put in. As in transformers, it stands for whatever the prompt has there."""

_CHUNKS_KEPT = 64
H = TypeVar("H", bound="History")


class Identity(NamedTuple):
    """The model that computed the tokens."""

    digest: str
    """Of samples of its weights, its adapters and its precision. It is the same in every process."""
    revision: tuple[int, int] | None = None
    """Which model object, and how often its weights had been written to."""

    def matches(self, other: "Identity | None") -> bool:
        if other is None or other.digest != self.digest:
            return False
        mine, theirs = self.revision, other.revision
        return mine is None or theirs is None or mine[0] != theirs[0] or mine[1] == theirs[1]


def codes_of(ids: Tensor, mask: Tensor | None) -> Tensor:
    return ids.clone() if mask is None else ids.masked_fill(mask.to(ids.device) == 0, PAD)


class History:
    """A code for each column: its token id, or one of the marks above."""

    def __init__(self) -> None:
        self.identity: Identity | None = None
        self.length = 0
        self.media = 0
        """The columns before this one were computed along with images or the like, and only hold as a whole."""
        self.offsets: Tensor | None = None
        """(rows, 1): how far the images have shifted later positions, in the models that need to be told."""
        self._chunks: tuple[Tensor, ...] = ()

    def fork(self: H) -> H:
        return copy.copy(self)

    def add(self, codes: Tensor) -> None:
        self._chunks, self.length = (*self._chunks, codes), self.length + codes.shape[1]
        if len(self._chunks) > _CHUNKS_KEPT:
            self.codes()

    def mark(self, code: int, columns: int) -> None:
        self.add(torch.full((1, columns), code))

    def codes(self) -> Tensor:
        if len(self._chunks) != 1:
            chunks = self._chunks or (torch.zeros(1, 0, dtype=torch.long),)
            rows, device = max(map(len, chunks)), chunks[-1].device
            self._chunks = (torch.cat([chunk.to(device).expand(rows, -1) for chunk in chunks], 1),)
        return self._chunks[0]

    def truncate(self, length: int) -> None:
        if length < self.length:
            self._chunks, self.length = (self.codes()[:, :length],) if length else (), length
        self.media = min(self.media, length)

    def select(self, rows: Rows) -> None:
        if len(self.codes()) > 1:
            self._chunks = (rows.take(self.codes()),)
        if self.offsets is not None and len(self.offsets) > 1:
            self.offsets = rows.take(self.offsets)

    def agrees_with(self, mask: Tensor | None) -> bool:
        """Whether a step's mask shows the earlier columns as they were shown when they were computed."""
        codes = self.codes()
        hidden = (
            torch.zeros_like(codes, dtype=torch.bool) if mask is None else mask[:, : self.length].to(codes.device) == 0
        )
        return bool(((hidden == (codes == PAD)) | (codes < PAD)).all())

    def best_rows(self, prompts: Tensor) -> tuple[list[int], int]:
        """For each prompt the row that shares most columns with it, and how many columns all of them share."""
        codes = self.codes().to(prompts.device)[:, : prompts.shape[1]]
        best = [_leading((codes == row[: codes.shape[1]]) | (codes == GIVEN)).max(0) for row in prompts]
        return [int(each.indices) for each in best], min(int(each.values) for each in best)

    def best_context(self, tokens: Tensor) -> tuple[int, int]:
        """The row that starts with most of these unpadded tokens, and with how many."""
        codes = self.codes().to(tokens.device)[:, : len(tokens)]
        best = _leading(codes == tokens[: codes.shape[1]]).max(0)
        return int(best.indices), int(best.values)

    def state(self) -> State:
        digest = self.identity and self.identity.digest
        state = {"model": digest, "length": self.length, "media": self.media, "codes": self.codes()}
        return state if self.offsets is None else {**state, "offsets": self.offsets}

    def load(self, state: State) -> None:
        self.identity = state["model"] and Identity(state["model"])
        self.length, self.media, self._chunks = state["length"], state["media"], (state["codes"],)
        self.offsets = state.get("offsets")


def _leading(equal: Tensor) -> Tensor:
    return equal.long().cumprod(-1).sum(-1)


class Digest(History):
    """The same in constant memory, for caches that never roll far back: one hash of all the columns of each row."""

    def add(self, codes: Tensor) -> None:
        added = _hash(codes, self.length)
        self._chunks = (added + self._chunks[0].to(added.device) if self.length else added,)
        self.length += codes.shape[1]

    def mark(self, code: int, columns: int) -> None:
        super().mark(UNKNOWN, columns)

    def truncate(self, length: int) -> None:
        if length < self.length:
            self._chunks, self.length, self.media = (), 0, 0
            if length:
                self.mark(UNKNOWN, length)

    def agrees_with(self, mask: Tensor | None) -> bool:
        return True  # these caches apply no mask to earlier columns

    def best_rows(self, prompts: Tensor) -> tuple[list[int], int]:
        if prompts.shape[1] < self.length:
            return [], 0
        found, rows = (_hash(prompts[:, : self.length], 0) == self.codes().to(prompts.device).T).max(1)
        return rows.tolist(), self.length * bool(found.all())

    def best_context(self, tokens: Tensor) -> tuple[int, int]:
        return 0, 0


def _hash(codes: Tensor, start: int) -> Tensor:
    """(rows, 1): the wrapping sum of a 64-bit mix of each code with its column."""
    columns = torch.arange(start, start + codes.shape[1], device=codes.device)
    return scrambled(codes.long() + (columns << 32)).sum(1, keepdim=True)


def scrambled(numbers: Tensor) -> Tensor:
    """Mix the bits of 64-bit integers, so that differences do not cancel in a sum."""
    for _ in range(3):
        numbers = (numbers ^ ((numbers >> 32) & 0xFFFFFFFF)) * 0x5851F42D4C957F2D + 1
    return numbers
