"""`Piece`: the tensors of one node. They are read out of a row of a cache, and put into an empty cache."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from kvcompat.adapters.layer import Layer
from kvcompat.adapters.native import NativeLayer, layer_from, map_tensors, tensors_in
from kvcompat.caches.encoding import Tree
from kvcompat.caches.state import CacheState
from kvcompat.caches.store.tree import Needs
from kvcompat.storage.layer import MOST_SHARED_SPANS, WORTH_SHARING, LayerStore
from kvcompat.storage.span import Span
from kvcompat.storage.tail import ROLLBACK
from kvcompat.storage.tensors import Pair

T = TypeVar("T")
TENSOR_OVERHEAD = 640
"""The bytes that Python, torch and the allocator spend on a tensor besides its numbers."""


class Piece(NamedTuple):
    """Nobody writes to its tensors, so any number of requests can read them."""

    stop: int
    pairs: dict[int, Pair]
    """By layer: the (1, kv_heads, tokens, head_dim) keys and values of the columns that end at `stop`."""
    states: dict[int, Tree]
    """By layer, in a checkpoint: the description of a layer of transformers' own."""

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in([self.pairs, self.states])

    @property
    def nbytes(self) -> int:
        """What a copy takes."""
        return sum(tensor.nbytes + TENSOR_OVERHEAD for tensor in self.tensors)

    def columns(self, start: int, stop: int) -> "Piece":
        """Views of what it holds of these columns."""
        pairs = {index: _cut(pair, self.stop, start, stop) for index, pair in self.pairs.items()}
        return Piece(stop, pairs, self.states)

    def copied(self, device_of: Callable[[int], torch.device] | None = None) -> "Piece":
        """A copy with no spare memory, which can be read both in and out of inference mode."""

        def copy(layers: dict[int, T]) -> dict[int, T]:
            devices = {index: device_of(index) if device_of else None for index in layers}
            return {
                index: map_tensors(each, partial(_contiguous_copy, device=devices[index]))
                for index, each in layers.items()
            }

        with torch.inference_mode(False):
            return Piece(self.stop, copy(self.pairs), copy(self.states))


def _contiguous_copy(tensor: Tensor, device: torch.device | None) -> Tensor:
    return tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)


def _cut(pair: Pair, end: int, start: int, stop: int) -> Pair:
    """What `pair`, whose columns end at `end`, has of those from `start` to `stop`."""
    first = end - pair[0].shape[2]
    if start <= first and end <= stop:
        return pair
    columns = slice(max(start - first, 0), max(stop - first, 0))
    return pair[0][:, :, columns], pair[1][:, :, columns]


def _joined(pairs: Sequence[Pair]) -> Pair:
    return torch.cat([keys for keys, _ in pairs], 2), torch.cat([values for _, values in pairs], 2)


def needs_of(state: CacheState) -> Needs:
    windows = [store.tail.window for store in state.stores() if store.tail.window]
    return Needs(max(windows, default=None), bool(state.natives()))


class CacheRow:
    """One row of a lossless cache. Its columns are counted from the end of its left padding."""

    def __init__(self, state: CacheState, row: int, padding: int) -> None:
        self.state, self.row, self.length, self.needs = state, row, state.seen - padding, needs_of(state)
        stores = {index: layer.store for index, layer in enumerate(state.layers) if isinstance(layer, Layer)}
        self._runs = {index: _runs(store, row, padding) for index, store in stores.items() if store.rows}
        self._sliding = [index for index in self._runs if stores[index].tail.window]
        firsts = (runs[0][0] - runs[0][1][0].shape[2] for runs in self._runs.values())
        self.complete_from = max([0, *firsts])
        """Its sliding layers have dropped the columns before this one."""

    @property
    def devices(self) -> dict[int, torch.device]:
        natives = {index: tensors_in(vars(layer)) for index, layer in self._natives().items()}
        states = {index: max(each, key=Tensor.numel).device for index, each in natives.items() if each}
        return {index: runs[-1][1][0].device for index, runs in self._runs.items()} | states

    def _natives(self) -> dict[int, object]:
        return {index: layer for index, layer in enumerate(self.state.layers) if not isinstance(layer, Layer)}

    def _columns(self, index: int, start: int, stop: int) -> Pair:
        parts = [_cut(pair, end, start, stop) for end, pair in self._runs[index]]
        parts = [each for each in parts if each[0].shape[2]] or parts[:1]
        return parts[0] if len(parts) == 1 else _joined(parts)

    def worth_keeping_from(self, stop: int) -> int:
        """Of a sliding layer the last window is kept, and some more for a prompt that changes the last tokens."""
        return max(self.needs.first_visible(stop - ROLLBACK), self.complete_from)

    def piece(self, start: int, stop: int, complete_from: int) -> Piece:
        """Views, where that is possible."""
        firsts = {index: complete_from if index in self._sliding else start for index in self._runs}
        return Piece(stop, {index: self._columns(index, first, stop) for index, first in firsts.items()}, {})

    def checkpoint(self, column: int, complete_from: int) -> Piece:
        def own(tensor: Tensor) -> Tensor:
            return tensor[self.row : self.row + 1] if tensor.ndim > 1 else tensor

        pairs = {
            index: self._columns(index, complete_from, column) for index in self._sliding if complete_from < column
        }
        states = {index: map_tensors(NativeLayer(each).description(), own) for index, each in self._natives().items()}
        return Piece(column, pairs, states)


def _runs(store: LayerStore, row: int, padding: int) -> list[tuple[int, Pair]]:
    """Views of all that a layer holds of a row, in order, each with the column at which it ends."""
    spans, keys, values, shift = store.segmented()
    runs, shared_until = [], 0
    for span in spans:
        (span_keys, span_values), owner = span.read(), row * span.rows // store.rows
        shared_until = span.stop + (shift[row] if shift else 0)
        runs.append((shared_until - padding, (span_keys[owner : owner + 1], span_values[owner : owner + 1])))
    tail = _cut((keys[row : row + 1], values[row : row + 1]), store.seen, shared_until, store.seen)
    return [*runs, (store.seen - padding, tail)]


def fill(
    state: CacheState, pieces: Sequence[Piece], length: int, devices: Mapping[int, torch.device], in_place: bool
) -> None:
    """Give an empty cache the first `length` columns of `pieces`. With `in_place`, long ones are not copied."""
    for index, description in pieces[-1].states.items():
        state.layers[index] = layer = layer_from(map_tensors(description, Tensor.clone))
        NativeLayer(layer).to(devices.get(index), None)
    for index in pieces[0].pairs:
        state.extend_to(index)
        store: LayerStore = state.layers[index].store
        first, end, parts = store.tail.first_visible(length), length, []
        for piece in reversed(pieces):
            if index in piece.pairs and piece.stop >= end > first:
                parts.append(_cut(piece.pairs[index], piece.stop, first, end))
                end -= parts[-1][0].shape[2]
        assert end == first
        parts.reverse()
        if in_place and store.tail.can_be_sealed and store.tail.window is None:
            parts = _share(store, parts)
        if parts:
            store.tail.load(*_joined(parts), length)


def _share(store: LayerStore, parts: list[Pair]) -> list[Pair]:
    """Make spans of the longest parts, and of the runs between them. Returns the parts that follow, for the tail."""
    widths = [keys.shape[2] for keys, _ in parts]
    longest = sorted(range(len(parts)), key=lambda index: -widths[index])[: MOST_SHARED_SPANS // 2]
    apart = {index for index in longest if widths[index] >= WORTH_SHARING}
    count, spans, column = max(apart, default=-1) + 1, [], 0
    for _, indices in groupby(range(count), lambda index: index if index in apart else -1):
        run = [parts[index] for index in indices]
        spans.append(Span.of(*(run[0] if len(run) == 1 else _joined(run)), column))
        column = spans[-1].stop
    if spans:
        store.spans, store.tail = tuple(spans), store.growing_tail.empty_at(column, 1)
    return parts[count:]
