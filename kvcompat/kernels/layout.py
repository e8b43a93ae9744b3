"""What a compiled kernel may assume of a call. It reads raw memory, so whatever does not fit is left to torch."""

import torch
from torch import Tensor

from kvcompat.storage.batch import Batch
from kvcompat.storage.codec import Packed
from kvcompat.storage.span import SegmentedKV, Span

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LONG = 256
"""Heads of more slots than this are another shape class, because they take several blocks and splits."""


def tail_floors(kv: SegmentedKV, batch: Batch) -> list[int]:
    """Each row's first column in the tail that is neither left padding nor covered by a shifted span."""
    first = batch.length - kv.keys.shape[2]
    if kv.shift is None:
        return [max(start, first) for start in batch.starts]
    return [max(start, first, kv.spans[-1].stop + shift) for start, shift in zip(batch.starts, kv.shift, strict=True)]


def call_class(
    query: Tensor, kv: SegmentedKV, batch: Batch, window: int | None, softcap: float | None, sinks: Tensor | None
) -> tuple[object, ...] | None:
    """The shape class of a call apart from its spans, or None if a kernel cannot read it in place."""
    rows, heads, tokens, width = query.shape
    _, kv_heads, slots, value_width = kv.values.shape
    tensors = [query, kv.keys, kv.values] if sinks is None else [query, kv.keys, kv.values, sinks]
    fits = (
        all(each.dtype in DTYPES and each.device == query.device and each.stride(-1) == 1 for each in tensors)
        and all(each.numel() for each in tensors)
        and kv.keys.shape == (rows, kv_heads, slots, width)
        and len(kv.values) == len(batch.starts) == len(kv.shift or batch.starts) == rows
        and heads % kv_heads == 0
        and tokens <= slots <= batch.length
        and (sinks is None or sinks.shape == (heads,))
        and (batch.non_pad_mask is None or batch.non_pad_mask.shape == (rows, batch.length))
    )
    features = (window, softcap, kv.shift, batch.non_pad_mask)
    sizes = heads // kv_heads, width, value_width, tokens > 1, slots > LONG
    return (*(each.dtype for each in tensors), *sizes, *(each is None for each in features)) if fits else None


def span_tensors(span: Span) -> list[Tensor | None]:
    """Keys, values and int32 columns, then a packed span's key zeros, scales and group starts, and its values' two."""
    slots, columns = span.slots, None if span.columns is None else span.columns.int().contiguous()
    if not isinstance(slots, Packed):
        return [slots.keys, slots.values, columns, None, None, None, None, None]
    rest = slots.key_zero, slots.key_scale, slots.group_starts, slots.value_zero, slots.value_scale
    return [slots.keys, slots.values, columns, *(each.contiguous() for each in rest)]


def span_class(span: Span, tensors: list[Tensor | None]) -> tuple[object, ...] | None:
    """The shape class of a span with these `span_tensors`, or None if a kernel cannot read it in place."""
    slots = span.slots
    numbers, bits = [slots.keys, slots.values], None
    if isinstance(slots, Packed):
        numbers, bits = [slots.key_scale, slots.value_scale], (slots.key_bits, slots.value_bits)
        if (slots.key_zero.dtype, slots.value_zero.dtype) != (slots.key_scale.dtype, slots.value_scale.dtype):
            return None
    held = min(len(each) for each in tensors[:3] if each is not None)
    fits = (
        all(each.dtype in DTYPES for each in numbers)
        and all(each is None or (type(each) is Tensor and each.device == slots.keys.device) for each in tensors)
        and slots.keys.stride(1) == slots.values.stride(1) == 1
        and all(0 <= start <= start + length <= held for start, length in zip(span.starts, span.lengths, strict=True))
    )
    return (*(each.dtype for each in numbers), bits, span.columns is None, max(span.lengths) > LONG) if fits else None
