"""Attention over a ring: each query sees the sinks and the latest tokens up to itself, however the text was chunked.

With a `Rotation`, positions count inside the window (StreamingLLM). The model is then given the position that a token
has in the window. We turn its query and key on to the token's rank, once, so that distances between recent tokens are
right for good, and turn a copy of the sinks to where they lie for each query.
"""

from typing import Any

import torch
from torch import Tensor

from kvcompat.attention.deferred import Context
from kvcompat.attention.masks import Mask, bias_of
from kvcompat.attention.rotary import Rotation
from kvcompat.attention.seam import Call
from kvcompat.storage.ring import Ring
from kvcompat.storage.segment import Segment

BLOCK = 64
"""How many queries attend at once. Each has its own copy of the sinks."""


class Chunk:
    """The tokens of one step. Its tensors are on the CPU, and the same for every layer."""

    def __init__(self, counts: list[int], real: Tensor | None, tokens: int, size: int) -> None:
        real = torch.ones(len(counts), tokens, dtype=torch.bool) if real is None else real.cpu()
        self.real = None if real.all() else [row.nonzero()[:, 0].tolist() for row in real]
        self.ranks = (torch.tensor(counts)[:, None] + real.cumsum(1) - 1).masked_fill(~real, -1)
        self.positions = self.ranks.clamp(0, size - 1)
        self.shifts = self.ranks.clamp(min=0) - self.positions
        self.shifted = bool(self.shifts.any())
        self.padding = int((~real).sum(1).max())
        self._tables: dict[Any, tuple[Tensor, Tensor]] = {}

    def turned(self, tensor: Tensor, rotation: Rotation | None, tokens: slice = slice(None), copies: int = 1) -> Tensor:
        if rotation is None or not self.shifted:
            return tensor
        key = id(rotation.frequencies), tensor.device
        if key not in self._tables:
            self._tables[key] = rotation.table(self.shifts, tensor.device)
        cos, sin = (each[:, :, tokens] for each in self._tables[key])
        if copies > 1 and cos.shape[2] > 1:
            cos, sin = cos.repeat_interleave(copies, 2), sin.repeat_interleave(copies, 2)
        return rotation.apply(tensor, (cos, sin))


class Window(Context):
    def __init__(self, ring: Ring, keys: Tensor, values: Tensor, chunk: Chunk, rotation: Rotation | None) -> None:
        self.ring, self.chunk, self.rotation = ring, chunk, rotation
        ring.prepare(keys, values)
        keys = chunk.turned(keys, rotation)
        local = ring.reach is not None and ring.reach < ring.size
        self.in_place = keys.shape[2] == 1 and chunk.real is None and len(set(ring.counts)) == 1 and not local
        if not self.in_place:  # the write will overwrite tokens that the first queries still see
            held = slice(ring.sinks, min(max(ring.counts), ring.size))
            self.ranks = torch.cat([ring.ranks()[:, held], chunk.ranks], 1)
            self.sides = [
                torch.cat([old[:, :, held], new], 2) for old, new in zip(ring.sides, (keys, values), strict=True)
            ]
        ring.write(keys, values, chunk.real)

    def attend(self, call: Call) -> Any:
        query = self.chunk.turned(call.query, self.rotation)
        if self.in_place:
            call.query = query
            return call.over(self._whole_ring(), None)
        outputs = []
        for start in range(0, query.shape[2], BLOCK):
            block = slice(start, start + BLOCK)
            call.query = query[:, :, block]
            keys, values, visible = self._seen_by(block)
            mask = Mask(bias_of(visible[:, None].to(keys.device, non_blocking=True), query.dtype))
            outputs.append(call.over([Segment(keys, values, 0, keys.shape[2])], mask)[0])
        return torch.cat(outputs, 1), None

    def _whole_ring(self) -> list[Segment]:
        ring, slots = self.ring, min(self.ring.counts[0], self.ring.size)
        keys, values = (side[:, :, :slots] for side in ring.sides)
        if not (self.rotation and self.chunk.shifted and ring.sinks):
            return [Segment(keys, values, 0, slots)]
        sinks = self.chunk.turned(keys[:, :, : ring.sinks], self.rotation)
        return [
            Segment(sinks, values[:, :, : ring.sinks], 0, ring.sinks),
            Segment(keys[:, :, ring.sinks :], values[:, :, ring.sinks :], ring.sinks, slots),
        ]

    def _seen_by(self, block: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Keys, values and (rows, queries, slots) visibility for a block of the step's queries."""
        ring, chunk = self.ring, self.chunk
        own, recent = chunk.ranks[:, block, None], ring.size - ring.sinks
        queries, before = own.shape[1], self.ranks.shape[1] - chunk.ranks.shape[1]
        reachable = block.start - recent - chunk.padding
        near = slice(before + reachable if reachable > 0 else 0, before + block.start + queries)
        ranks = self.ranks[:, None, near]
        visible = (ranks >= ring.sinks) & (ranks <= own) & (own - ranks < min(recent, ring.reach or recent))
        sink = torch.arange(ring.sinks)
        where = own if self.rotation is None else chunk.positions[:, block, None]
        sees_sink = (sink <= own) & (where - sink < ring.reach if ring.reach else True)
        keys, values = (side[:, :, : ring.sinks] for side in ring.sides)
        if self.rotation and chunk.shifted and ring.sinks:
            keys = chunk.turned(keys.repeat(1, 1, queries, 1), self.rotation, block, ring.sinks)
            values = values.repeat(1, 1, queries, 1)
            sees_sink = (sees_sink[:, :, None] & torch.eye(queries, dtype=torch.bool)[:, :, None]).flatten(2)
        keys, values = (
            torch.cat([first, side[:, :, near]], 2) for first, side in zip((keys, values), self.sides, strict=True)
        )
        return keys, values, torch.cat([sees_sink, visible], 2)
