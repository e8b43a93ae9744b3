"""`Record`: what each column of a cache was computed from, and by which model."""

import copy
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvcompat.reuse.codes import GIVEN, PAD, UNKNOWN, is_media, last_column
from kvcompat.reuse.fingerprint import Fingerprint
from kvcompat.reuse.hashing import prefix_hash
from kvcompat.storage.tensors import Rows

NEVER = 2**62
_CHUNKS_KEPT = 64


@dataclass
class Record:
    """Its fields are replaced and never changed in place, so `copy.copy` gives an independent record."""

    length: int = 0
    chunks: tuple[Tensor, ...] = ()
    """The codes of the columns from `folded` on, in pieces that each have one row or all."""
    folded: int = 0
    """In a cache that never rolls far back, `folded_hash` stands for this many first columns."""
    folded_hash: Tensor | None = None
    fingerprint: Fingerprint | None = None
    """Of the model that computed the columns from `trusted` to `unverified_from`."""
    trusted: int = 0
    """The user has vouched that this many first columns hold for any model."""
    unverified_from: int = NEVER
    pinned: int = 0
    """This many first columns were put in or edited by the user, so computing them again would lose something."""
    blocks: tuple[tuple[int, int], ...] = ()
    """Ranges of columns that hold only as a whole: their tokens attend to later ones, or were put in together."""
    has_soft_prompt: bool = False
    """Whether it has embeddings that were fed by hand, and that no prompt has stood for yet."""
    media_stop: int = 0
    """The column after the last that stands for media."""
    offsets: Tensor | None = None
    """(rows, 1): how far images have shifted later positions, in the models that need to be told."""
    rescaled: bool = False
    """Whether the text has been so long that the model rescaled its rotary embedding."""
    watch: object = field(default=None, repr=False)
    """The state of the model at the last step, as `watch.Watch` saw it."""

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "watch": None}

    def __copy__(self) -> "Record":
        return Record(**vars(self))

    @property
    def rows(self) -> int:
        return max(map(len, (*self.chunks, *([] if self.folded_hash is None else [self.folded_hash]))), default=1)

    def codes(self) -> Tensor:
        """(rows, length - folded)"""
        if len(self.chunks) != 1 or len(self.chunks[0]) != self.rows:
            chunks, rows = self.chunks or (torch.zeros(1, 0, dtype=torch.long),), self.rows
            self.chunks = (torch.cat([chunk.to(chunks[-1].device).expand(rows, -1) for chunk in chunks], 1),)
        return self.chunks[0]

    def add(self, codes: Tensor, limit: int | None = None) -> None:
        """With a `limit`, no more columns than that are kept one by one."""
        self.chunks, self.length = (*self.chunks, codes), self.length + codes.shape[1]
        if limit is not None and self.length - self.folded > limit:
            self._fold()
        elif len(self.chunks) > _CHUNKS_KEPT:
            self.codes()

    def mark(self, code: int, columns: int) -> None:
        self.add(torch.full((1, columns), code))

    def note_model(self, fingerprint: Fingerprint | None) -> None:
        """Say which model computes the next columns; None if it was not identified."""
        own = self.fingerprint if self.length > self.trusted else None
        if fingerprint is None or (own is not None and fingerprint.difference(own)):
            self.unverified_from = min(self.unverified_from, self.length)
        else:
            self.fingerprint = fingerprint

    def agrees_with(self, mask: Tensor | None) -> bool:
        """Whether a step's mask shows the earlier columns as they were shown when they were computed."""
        codes = self.codes()
        hidden = False if mask is None else mask[:, self.folded : self.length].to(codes.device) == 0
        return bool((((codes == PAD) == hidden) | (codes == GIVEN) | (codes == UNKNOWN)).all())

    def _fold(self) -> None:
        """Keep only a hash of the columns so far, unless some have yet to be claimed by a prompt."""
        codes = self.codes()
        if not (codes == GIVEN).any():
            earlier = 0 if self.folded_hash is None else self.folded_hash.to(codes.device)
            self.folded_hash, self.folded, self.chunks = prefix_hash(codes, self.folded) + earlier, self.length, ()

    def trust(self) -> None:
        codes = self.codes()
        self.chunks, self.trusted = (codes.masked_fill(codes == UNKNOWN, GIVEN),), self.length
        self.fingerprint, self.unverified_from = None, NEVER

    def truncated(self, length: int) -> "Record":
        if length >= self.length:
            return self
        if not length:
            return Record()
        short = copy.copy(self)
        if length < self.folded:
            short.chunks, short.folded, short.folded_hash = (torch.full((1, length), UNKNOWN),), 0, None
        else:
            short.chunks = (self.codes()[:, : length - self.folded],)
        short.length, short.trusted, short.pinned = length, min(self.trusted, length), min(self.pinned, length)
        short.unverified_from = NEVER if length <= self.unverified_from else self.unverified_from
        short.blocks = tuple(block for block in self.blocks if block[0] < length)
        if length < self.media_stop:
            short.media_stop = last_column(is_media(short.codes()))
            short.offsets = None if short.media_stop or self.offsets is None else torch.zeros_like(self.offsets)
        return short

    def without_rows(self) -> "Record":
        """For a cache whose rows were moved out of our sight: it is still known only what they all have in common."""
        codes, common = self.codes(), self.selected(Rows.of([0]))
        differs = (codes != codes[:1]).any(0, keepdim=True) | (self.folded > 0)
        common.chunks = (codes[:1].masked_fill(differs, UNKNOWN),)
        return common.truncated(self.folded - 1) if self.folded else common

    def selected(self, rows: Rows) -> "Record":
        def take(tensor: Tensor | None) -> Tensor | None:
            return tensor if tensor is None or len(tensor) == 1 else rows.take(tensor)

        chosen, codes = copy.copy(self), self.codes()
        chosen.chunks = (codes if len(codes) == 1 else rows.take(codes),)
        chosen.folded_hash, chosen.offsets = take(self.folded_hash), take(self.offsets)
        return chosen
