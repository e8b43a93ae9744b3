"""`kvcompat::attend`: one token's attention as a torch operator, for graphs that are captured or compiled.

A graph freezes Python numbers, so the operator takes the tail with all its room, and the live columns as tensors.
"""

import itertools
import weakref

import torch
from torch import Tensor

from kvcompat.kernels import dispatch
from kvcompat.storage.batch import Batch
from kvcompat.storage.span import SegmentedKV, Span


class CannotCapture(Exception):
    """A step does something that a replay would not repeat, so it has to run eagerly."""


_CAPTURED: "weakref.WeakValueDictionary[int, CapturedSpans]" = weakref.WeakValueDictionary()
_HANDLES = itertools.count(1)


class CapturedSpans:
    """One layer's spans, which an operator cannot take as an argument. It finds them by `handle` while this lives."""

    def __init__(self, spans: tuple[Span, ...], shift: tuple[int, ...] | None, batch: Batch) -> None:
        """`batch` keeps the kernel's plans, whose copies to the device must not be part of a graph."""
        self.spans, self.shift, self.batch, self.handle = spans, shift, batch, next(_HANDLES)
        _CAPTURED[self.handle] = self


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    bounds: Tensor,
    non_pad_mask: Tensor,
    scale: float,
    handle: int = 0,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The tail's room ends where the (rows, columns) `non_pad_mask` does. `bounds` is as in `Batch`."""
    layer = _CAPTURED[handle] if handle else None
    kv = SegmentedKV(layer.spans, keys, values, layer.shift) if layer else SegmentedKV((), keys, values)
    options = scale, window, softcap, sinks
    backend = dispatch.backend_for(query.device.type, fast=True)
    if backend is not None and backend.reads_bounds and backend.kernel is not None:
        result = backend.kernel(query, kv, layer.batch if layer else Batch.on_device(bounds, non_pad_mask), *options)
        if result is not None and result[1] not in backend.proven:
            live, batch = _live(kv, bounds, non_pad_mask)
            backend.prove(result[0], result[1], query, live, batch, *options)  # if it fails, the kernel is dropped
        if result is not None and backend.kernel is not None:
            return result[0]
    if query.is_cpu:
        kv, batch = _live(kv, bounds, non_pad_mask)
        if layer or batch.padding_mask()[:, -1].all():
            return dispatch.attend(query, kv, batch, *options)
    elif layer:
        raise CannotCapture("no kernel reads this layer's length on the device")
    return dispatch.attend_masked(query, keys, values, non_pad_mask[:, None, None].bool(), scale)


def _live(kv: SegmentedKV, bounds: Tensor, non_pad_mask: Tensor) -> tuple[SegmentedKV, Batch]:
    """The call as an eager step would make it. This waits for the device."""
    length = int(bounds[0, 1])
    slots = kv.keys.shape[2] - (non_pad_mask.shape[1] - length)
    batch = Batch.of(non_pad_mask[:, :length], len(bounds), length, bounds.device)
    return kv._replace(keys=kv.keys[:, :, :slots], values=kv.values[:, :, :slots]), batch


def _output_like(query: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], values.shape[3])


# `torch.library.custom_op` would import the compiler at its first call, which takes seconds.
_LIBRARY = torch.library.Library("kvcompat", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "attend(Tensor query, Tensor keys, Tensor values, Tensor bounds, Tensor non_pad_mask, float scale, int handle=0, "
    "int? window=None, float? softcap=None, Tensor? sinks=None) -> Tensor"
)
_LIBRARY.impl("attend", _attend, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("kvcompat::attend", _output_like, lib=_LIBRARY)


def attend_captured(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    layer: CapturedSpans,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention over a layer's spans and the live part of its tail, whose room ends at the length of `layer.batch`."""
    live = layer.batch.bounds, layer.batch.non_pad_mask
    output: Tensor = torch.ops.kvcompat.attend(query, keys, values, *live, scale, layer.handle, window, softcap, sinks)
    return output


def attend_compiled(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attention under a boolean (rows or 1, 1, 1, slots) mask, which reads no slot before or after the visible ones."""
    visible = mask[:, 0, 0].expand(query.shape[0], -1).to(torch.uint8).contiguous()
    length = (visible * torch.arange(1, visible.shape[1] + 1, device=visible.device)).max().clamp(min=1)
    bounds = torch.stack([visible.argmax(1), length.expand(query.shape[0])], 1)
    output: Tensor = torch.ops.kvcompat.attend(query, keys, values, bounds, visible, scale)
    return output
