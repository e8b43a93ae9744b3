"""How a step is cut up for torch's kernels, so that padding is skipped and masks are small or absent."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kvcompat.kernels.fused import CALL_COST, FEW_TOKENS
from kvcompat.kernels.layout import tail_floors
from kvcompat.storage.batch import Batch
from kvcompat.storage.span import SegmentedKV, Span
from kvcompat.storage.tensors import for_rows

ALL = slice(None)
SMALL_MASK = 2**16
"""Up to this many tokens x slots, one masked call is faster than two unmasked ones and their merge."""
LONG_ROW = 2**23
"""From this many multiplications in a row's scores, a padded prompt is taken row by row."""
LONG_BLOCK, SHORT_BLOCK = 1024, 256
"""The most queries in a tile that needs a mask. Long tiles compute faster, and short ones skip more hidden keys."""
UNFUSED_BLOCK = 128
"""The most queries in a tile whose scores are written to memory."""


class Cut(NamedTuple):
    """The slots of one segment that a tile reads. The segments are the spans and then the tail."""

    segment: int
    owners: slice
    """The segment's rows."""
    slots: slice
    masked: bool = False
    causal: bool = False
    bias: Tensor | None = None
    """The mask, if it is small and the same in every layer."""


class Tile(NamedTuple):
    """Some rows' queries, and all that they see. A query that is in no tile is padding."""

    rows: slice
    tokens: slice
    cuts: list[Cut]


@dataclass
class Planner:
    """Plans one call. It looks only at shapes and at the host's copy of the batch, so it never waits for a device."""

    query: Tensor
    kv: SegmentedKV
    batch: Batch
    window: int | None
    has_lse: bool
    """Whether a fused kernel gives the log-sum-exp, without which a tile is best one call."""
    softmax_only: bool
    """Whether there is neither a soft cap nor a sink."""

    def __post_init__(self) -> None:
        self.rows, _, self.tokens, _ = self.query.shape
        self.first_query = self.batch.length - self.tokens
        self.tail_start = self.batch.length - self.kv.keys.shape[2]
        self.shift = self.kv.shift or (0,) * self.rows
        self.floors = tail_floors(self.kv, self.batch)

    def tiles(self) -> list[Tile]:
        return [self._tile(rows, *block) for rows in self._row_groups() for block in self._blocks(rows)]

    def _row_groups(self) -> list[slice]:
        _, kv_heads, slots, width = self.kv.keys.shape
        if len(set(self.floors)) == 1:
            return [ALL]
        if self.tokens > FEW_TOKENS:
            long = self.query[0].numel() * slots >= LONG_ROW
            return [slice(row, row + 1) for row in range(self.rows)] if long else [ALL]
        if self.kv.spans or not self.query.is_cpu:
            return [ALL]
        order, threads = sorted(range(self.rows), key=self.floors.__getitem__), torch.get_num_threads()

        def cost(groups: list[list[int]]) -> int:
            """A thread takes whole heads, so too few of them leave threads idle."""
            busy = [-(-len(group) * kv_heads // threads) * threads for group in groups]
            reads = [(self.batch.length - self.floors[group[0]]) * width for group in groups]
            return sum(CALL_COST + heads * each for heads, each in zip(busy, reads, strict=True))

        choices = ([order[at : at + size] for at in range(0, self.rows, size)] for size in (self.rows, 1, 2))
        best = min(choices, key=cost)
        # Any two rows are a view.
        return [ALL] if len(best) == 1 else [slice(min(g), max(g) + 1, max(max(g) - min(g), 1)) for g in best]

    def _blocks(self, rows: slice) -> list[tuple[int, int]]:
        """The columns of each tile's queries."""
        floors, length = self.floors[rows], self.batch.length
        start, size = max(self.first_query, min(floors)), length
        if not self.has_lse and (self.kv.spans or not self.softmax_only):
            size = UNFUSED_BLOCK
        elif self.window is not None:
            size = min(max(self.window // 2, SHORT_BLOCK), LONG_BLOCK)
        elif self.batch.non_pad_mask is not None or len(set(floors)) > 1 or (floors[0] < start and not self.has_lse):
            size = SHORT_BLOCK if length - min(floors) <= 2 * LONG_BLOCK else LONG_BLOCK
        count = -(-(length - start) // size)
        return list(pairwise(start + (length - start) * at // max(count, 1) for at in range(count + 1)))

    def _tile(self, rows: slice, start: int, stop: int) -> Tile:
        holes, window = self.batch.non_pad_mask is not None, self.window or self.batch.length
        first_sees, last_sees = start + 1 - window, stop - window
        cuts = []
        for index, span in enumerate(self.kv.spans):
            pairs = list(zip(self.batch.starts[rows], self.shift[rows], strict=True))
            low = max(min(max(floor, first_sees) - shift for floor, shift in pairs), span.start)
            high = max(max(floor, last_sees) - shift for floor, shift in pairs)
            owner = (rows.start or 0) * span.rows // self.rows
            owners = ALL if rows == ALL else slice(owner, owner + 1)
            if low < span.stop and span.columns is None:
                cuts.append(Cut(index, owners, slice(low - span.start, None), holes or high > low))
            elif low < span.stop:
                cuts.append(Cut(index, owners, ALL, holes or high > span.start))

        floors, tail = self.floors[rows], len(self.kv.spans)
        low = max(min(floors), first_sees)
        seen = slice(low - self.tail_start, stop - self.tail_start)
        if holes or max(*floors, last_sees) > low:
            cuts.append(Cut(tail, rows, seen, masked=True))
        elif stop - start == 1 or low == start:
            cuts.append(Cut(tail, rows, seen, causal=stop - start > 1))
        elif self.has_lse and (stop - start) * (stop - low) > SMALL_MASK:
            own = start - self.tail_start
            cuts += [Cut(tail, rows, slice(seen.start, own)), Cut(tail, rows, slice(own, seen.stop), causal=True)]
        else:
            cuts.append(Cut(tail, rows, seen, masked=True))

        tile = Tile(rows, slice(start - self.first_query, stop - self.first_query), cuts)
        for at, cut in enumerate(cuts):
            evicted = cut.segment < tail and self.kv.spans[cut.segment].columns is not None
            if cut.masked and self.tokens <= SHORT_BLOCK and not evicted:
                cuts[at] = cut._replace(bias=self.bias(tile, cut))
        return tile

    def bias(self, tile: Tile, cut: Cut) -> Tensor:
        """The cut's additive mask: (rows, kv_heads or 1, tokens or 1, slots)."""
        device, in_tail = self.query.device, cut.segment == len(self.kv.spans)
        per_row = torch.tensor([self.floors if in_tail else self.batch.starts, self.shift])
        floors, shift = per_row[:, tile.rows, None, None].to(device, non_blocking=True)
        if in_tail:
            columns = torch.arange(cut.slots.start, cut.slots.stop, device=device)[None, None] + self.tail_start
        else:
            columns = _columns(self.kv.spans[cut.segment], self.rows)[tile.rows, :, cut.slots]
            columns = torch.where(columns < 0, -1, columns + shift)
        visible = columns >= floors
        if self.batch.non_pad_mask is not None:
            real = self.batch.non_pad_mask.to(device)[tile.rows, None]
            visible = visible & real.take_along_dim(columns.clamp(0, self.batch.length - 1), 2)
        # With a finite bias, a cut that is all hidden merges as nothing. The CPU's SDPA is faster with an infinite one.
        alone = len(tile.cuts) == 1 and self.softmax_only and self.query.is_cpu
        lowest = -torch.inf if alone else torch.finfo(self.query.dtype).min / 4
        hidden = torch.full((), lowest, dtype=self.query.dtype, device=device)
        bias, columns = torch.where(visible, 0.0, hidden)[:, :, None], columns[:, :, None]
        queries = torch.arange(tile.tokens.start, tile.tokens.stop, device=device)[:, None] + self.first_query
        if self.window is not None:
            return torch.where((columns <= queries) & (columns > queries - self.window), bias, hidden)
        return torch.where(columns <= queries, bias, hidden) if in_tail and len(queries) > 1 else bias


def _columns(span: Span, rows: int) -> Tensor:
    table = span.column_table()
    return for_rows(table[:, :1] if span.columns is None else table, rows)
