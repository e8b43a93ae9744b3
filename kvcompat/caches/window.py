"""Attention over a ring: each query sees the sinks and the latest tokens up to itself, however the text was chunked.

With a `Rotation`, positions count inside the window (StreamingLLM). The model is then given the position that a token
has in the window. We turn its query and key on to the token's position in the text, once, so that distances between
recent tokens are right for good, and turn a copy of the sinks to where they lie for each query.
"""

import torch
from torch import Tensor

from kvcompat.adapters.attention import Attention, AttentionCall, CausalMask
from kvcompat.caches.lazy import LayerView
from kvcompat.caches.rotary import Rotation
from kvcompat.errors import CacheError
from kvcompat.storage.batch import Batch
from kvcompat.storage.rolling import RollingTail
from kvcompat.storage.span import SegmentedKV, Span
from kvcompat.storage.tensors import Pair

BLOCK = 64
"""How many queries attend at once. Each has its own copy of the sinks."""


class Chunk:
    """The tokens of one step. Its tensors are on the CPU, and the same for every layer."""

    def __init__(self, counts: list[int], non_pad_mask: Tensor | None, tokens: int, size: int) -> None:
        real = torch.ones(len(counts), tokens, dtype=torch.bool) if non_pad_mask is None else non_pad_mask.cpu()
        self.real = None if real.all() else [row.nonzero()[:, 0].tolist() for row in real]
        self.positions = (torch.tensor(counts)[:, None] + real.cumsum(1) - 1).masked_fill(~real, -1)
        """Of each token among the real ones of its row; -1 for padding."""
        self.window_positions = self.positions.clamp(0, size - 1)
        self.shifts = self.positions.clamp(min=0) - self.window_positions
        self.shifted = bool(self.shifts.any())
        self.padding = int((~real).sum(1).max())
        self.is_one_even_token = tokens == 1 and self.real is None and len(set(counts)) == 1
        self.ring = Batch((0,) * len(counts), min(counts[0] + 1, size), real.device)
        """For one such token, the slots of the ring as if they were consecutive columns."""
        self._tables: dict[tuple[int, torch.device], Pair] = {}
        self._sinks: dict[object, tuple[Tensor, Tensor, Span]] = {}

    def table(self, rotation: Rotation, device: torch.device) -> Pair:
        """The cosines and sines that turn each token from its position in the window to that in the text."""
        key = id(rotation.frequencies), device
        if key not in self._tables:
            self._tables[key] = rotation.table(self.shifts, device)
        return self._tables[key]

    def span_of(self, keys: Tensor, values: Tensor) -> Span:
        """One layer's turned sinks, until the next layer's. The layers share a span, so a kernel plans it once."""
        if torch.is_grad_enabled():
            return Span.of(keys, values, 0)
        kind = keys.shape, values.shape, keys.dtype, values.dtype, keys.device
        if kind not in self._sinks:
            room = keys.new_empty(keys.shape), values.new_empty(values.shape)
            self._sinks[kind] = *room, Span.of(*room, 0)
        own_keys, own_values, span = self._sinks[kind]
        own_keys.copy_(keys)
        own_values.copy_(values)
        return span


class WindowView(LayerView):
    """Adds a step's keys and values to the ring, and keeps what its queries need of those that they overwrite."""

    def __init__(
        self,
        ring: RollingTail,
        window: int | None,
        keys: Tensor,
        values: Tensor,
        chunk: Chunk,
        rotation: Rotation | None,
    ) -> None:
        self.ring, self.window, self.chunk, self.rotation = ring, window, chunk, rotation
        ring.prepare(keys, values)
        self.in_place = chunk.is_one_even_token and (window is None or window >= ring.size)
        self.table = chunk.table(rotation, keys.device) if rotation and chunk.shifted else None
        self.sinks: Tensor | None = None
        """For a token that attends in place, the keys of the sinks, turned to where they lie for it."""
        if rotation and self.table and self.in_place and ring.sinks:
            both = rotation.apply(torch.cat([ring.memory[0][:, :, : ring.sinks], keys], 2), self.table)
            self.sinks, keys = both[:, :, :-1].to(ring.memory[0].dtype), both[:, :, -1:]
        elif rotation and self.table:
            keys = rotation.apply(keys, self.table)
        if not self.in_place:
            held = slice(ring.sinks, min(max(ring.counts), ring.size))
            self.positions = torch.cat([ring.positions()[:, held], chunk.positions], 1)
            self.recent = [
                torch.cat([old[:, :, held], new], 2) for old, new in zip(ring.memory, (keys, values), strict=True)
            ]
        ring.write(keys, values, chunk.real)
        self.slots = min(ring.seen, ring.size)

    def tensors(self) -> Pair:
        raise CacheError(
            "this model changes its keys or values between the cache and its attention, so a cache with a "
            "window cannot serve it; use DynamicCache, QuantizedCache or CompressedCache"
        )

    def attend(self, call: AttentionCall) -> Attention:
        if self.rotation and self.table:
            call.query = self.rotation.apply(call.query, self.table)
        if not self.in_place:
            return self._attend_in_blocks(call)
        # One query sees the whole ring, so the order of the slots does not matter.
        (keys, values), batch, sinks = self.ring.memory, self.chunk.ring, self.sinks
        own = slice(0 if sinks is None else self.ring.sinks, batch.length)
        if not call.fits_kernels:
            keys = keys[:, :, own] if sinks is None else torch.cat([sinks, keys[:, :, own]], 2)
            return call.under(keys, values[:, :, : own.stop], keys.new_zeros(1, 1, 1, batch.length))
        batch.device, spans = (
            keys.device,
            () if sinks is None else (self.chunk.span_of(sinks, values[:, :, : own.start]),),
        )
        return call.in_kernel(SegmentedKV(spans, keys[:, :, own], values[:, :, own]), CausalMask(batch, None))

    def _attend_in_blocks(self, call: AttentionCall) -> Attention:
        query, outputs = call.query, []
        for start in range(0, query.shape[2], BLOCK):
            block = slice(start, start + BLOCK)
            call.query = query[:, :, block]
            keys, values, visible = self._seen_by(block)
            outputs.append(call.under(keys, values, visible[:, None].to(keys.device, non_blocking=True))[0])
        return torch.cat(outputs, 1), None

    def _seen_by(self, block: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Keys, values and (rows, queries, slots) visibility for a block of the step's queries."""
        ring, chunk, window = self.ring, self.chunk, self.window
        own, recent = chunk.positions[:, block, None], ring.size - ring.sinks
        queries, before = own.shape[1], self.positions.shape[1] - chunk.positions.shape[1]
        oldest = block.start - recent - chunk.padding
        near = slice(before + oldest if oldest > 0 else 0, before + block.start + queries)
        positions = self.positions[:, None, near]
        visible = (positions >= ring.sinks) & (positions <= own) & (own - positions < min(recent, window or recent))
        sink = torch.arange(ring.sinks)
        where = own if self.rotation is None else chunk.window_positions[:, block, None]
        sees_sink = (sink <= own) & (where - sink < window if window else True)
        keys, values = (held[:, :, : ring.sinks] for held in ring.memory)
        if self.rotation and self.table and ring.sinks:
            cos, sin = (each[:, :, block].repeat_interleave(ring.sinks, 2) for each in self.table)
            keys = self.rotation.apply(keys.repeat(1, 1, queries, 1), (cos, sin))
            values = values.repeat(1, 1, queries, 1)
            sees_sink = (sees_sink[:, :, None] & torch.eye(queries, dtype=torch.bool)[:, :, None]).flatten(2)
        keys, values = (
            torch.cat([first, rest[:, :, near]], 2) for first, rest in zip((keys, values), self.recent, strict=True)
        )
        return keys, values, torch.cat([sees_sink, visible], 2)
