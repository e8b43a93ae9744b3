"""`CapturedStep`: a decoding step that a graph can repeat, because it takes its column from the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvcompat.adapters.attention import Attention, AttentionCall
from kvcompat.adapters.upstream import Inputs
from kvcompat.caches.context import ForwardContext
from kvcompat.caches.lazy import LayerView
from kvcompat.caches.state import CacheState
from kvcompat.kernels import operator
from kvcompat.kernels.operator import CannotCapture, CapturedSpans
from kvcompat.storage.batch import Batch
from kvcompat.storage.layer import LayerStore
from kvcompat.storage.tensors import Pair

RESERVE = 256
"""How many tokens a growing tail gets room for before a capture, at least."""


class CapturedLayer(NamedTuple):
    """Where a layer lay when the step was made."""

    room: Pair
    offset: int
    spans: CapturedSpans


class CapturedStep:
    """Its pass writes the new token into the room of each tail, and changes nothing on the host; `advance` does that.

    So a pass can be run, recorded or replayed any number of times, and an ordinary one can still take its place.
    """

    def __init__(self, stores: list[LayerStore], rows: int, device: torch.device) -> None:
        rooms = [room for store in stores if (room := store.tail.room(RESERVE)) and room[0].device == device]
        if not 0 < len(rooms) == len(stores):
            raise CannotCapture("a layer has no room at a fixed address on the device")
        self.stop = min(store.tail.offset + room[0].shape[2] for store, room in zip(stores, rooms, strict=True))
        """The column at which the first tail is full."""
        self.rows, self._non_pad_mask = rows, torch.ones(rows, self.stop, dtype=torch.uint8, device=device)
        self.batch = Batch.on_device(torch.zeros(rows, 2, dtype=torch.long, device=device), self._non_pad_mask)
        self.layers = [
            CapturedLayer(room, store.tail.offset, CapturedSpans(store.spans, store.shift, self.batch))
            for store, room in zip(stores, rooms, strict=True)
        ]
        self._unwritten: dict[int, CapturedLayer] = {}
        self._slots: dict[int, Tensor] = {}

    def fits(self, stores: list[LayerStore], seen: int) -> bool:
        """Whether these layers still lie where they did, and have room for the token after `seen`."""
        if seen >= self.stop or len(stores) != len(self.layers):
            return False
        for store, (room, offset, captured) in zip(stores, self.layers, strict=True):
            tail, now = store.tail, store.tail.room()
            if now is None or now[0] is not room[0] or (tail.offset, tail.seen, tail.rows) != (offset, seen, self.rows):
                return False
            if (store.spans, store.shift) != (captured.spans, captured.shift):
                return False
        return True

    def prepare(self, stores: list[LayerStore], seen: int, attention_mask: Tensor | None) -> None:
        """Tell the device about the token after `seen`, without waiting for it."""
        self._stores, bounds = list(map(id, stores)), self.batch.bounds
        self._non_pad_mask[:, : seen + 1] = 1 if attention_mask is None else attention_mask != 0
        bounds[:, 0] = self._non_pad_mask.argmax(1)
        bounds[:, 1] = seen + 1

    def begin(self) -> None:
        """Called before each pass."""
        self._unwritten, self._slots = dict(zip(self._stores, self.layers, strict=True)), {}

    def update(
        self, state: CacheState, store: LayerStore, keys: Tensor, values: Tensor, index: int, options: Inputs
    ) -> Pair:
        layer = self._unwritten.pop(id(store), None)
        if layer is None or "sliding_window" in options or keys.shape[::2] != (self.rows, 1):
            raise CannotCapture("the model does not add one token to each layer")
        if layer.offset not in self._slots:
            self._slots[layer.offset] = self.batch.bounds[0, 1:] - (layer.offset + 1)
        held = [each[: self.rows, :, : self.stop - layer.offset] for each in layer.room]
        for room, new in zip(held, (keys, values), strict=True):
            room.index_copy_(2, self._slots[layer.offset], new.to(room.dtype))
        slots = store.tail.mask_sizes(1)[0]
        return CapturedView(held[0], held[1], layer.spans, store.tail.window, slots).stand_ins(keys, values)

    def finish(self, state: CacheState, context: ForwardContext) -> None:
        if self._unwritten:
            raise CannotCapture("the model does not add one token to each layer")


class CapturedView(LayerView):
    """A layer's spans, and the room of its tail."""

    def __init__(self, keys: Tensor, values: Tensor, spans: CapturedSpans, window: int | None, slots: int) -> None:
        self.keys, self.values, self.spans, self.window, self.slots = keys, values, spans, window, slots

    def tensors(self) -> Pair:
        raise CannotCapture("the model works on its keys between the cache and its attention")

    def attend(self, call: AttentionCall) -> Attention:
        causal = call.causal_mask(self.spans.batch.length) if call.fits_kernels else None
        if causal is None or causal.batch is not self.spans.batch:
            raise CannotCapture("the kernels do not compute this model's attention")
        window = min(filter(None, (causal.window, self.window)), default=None)
        layer = self.keys, self.values, self.spans
        return operator.attend_captured(call.query, *layer, call.scale, window, *call.softcap_and_sinks), None
