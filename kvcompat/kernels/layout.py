"""The planning that the compiled kernels share. They read raw memory, so whatever does not fit is left to torch."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from kvcompat.storage.batch import Batch
from kvcompat.storage.codec import Packed
from kvcompat.storage.span import SegmentedKV, Span

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SPAN_TENSORS = ("keys", "values", "columns", "key_zero", "key_scale", "group_starts", "value_zero", "value_scale")
LONG = 256
"""Heads of more slots than this are another shape class, because they take several blocks and splits."""

Arguments = tuple[Tensor, SegmentedKV, Batch, float, int | None, float | None, Tensor | None]
"""Those of `reference.attend`."""
ShapeClass = tuple[object, ...]
"""All that decides which code of a kernel runs: dtypes, widths, bits and features."""
_Call = TypeVar("_Call")
_Span = TypeVar("_Span")


def planned(
    plan_call: Callable[[Arguments], _Call | None],
    plan_span: Callable[[Span, list[Tensor | None]], _Span],
    arguments: Arguments,
) -> tuple[ShapeClass, _Call, list[_Span]] | None:
    """The call's shape class and a backend's plans, or None if a kernel cannot take the call.

    `plan_call` runs once for all the layers of a step, and `plan_span` once for a span, on its `SPAN_TENSORS`.
    """
    query, (spans, keys, values, shift), batch, scale, window, softcap, sinks = arguments
    device, shape, value_shape = query.device, query.shape, values.shape
    key = (
        (plan_call, scale, window, softcap, shift and (shift, spans[-1].stop)),
        (shape, query.stride(), query.dtype, device),
        (keys.shape, keys.stride(), keys.dtype, keys.device),
        (value_shape, values.stride(), values.dtype, values.device),
        sinks is not None and (sinks.shape, sinks.stride(), sinks.dtype, sinks.device),
    )
    found: Any = batch.plans.get(key)
    if found is None:
        fits = _call_class(arguments)
        found = batch.plans[key] = fits, fits and plan_call(arguments)
    shape_class, call = found
    if call is None:
        return None
    plans = []
    for span in spans:
        found = span.plans.get(plan_span)
        if found is None:
            tensors = _span_tensors(span)
            fits, place = _span_class(span, tensors), (span.heads, span.slots.keys.device)
            found = span.plans[plan_span] = fits, place, span.rows, fits and plan_span(span, tensors)
        own_class, place, owners, plan = found
        if plan is None or place != ((value_shape[1], shape[3], value_shape[3]), device) or shape[0] % owners:
            return None
        if own_class not in shape_class:
            shape_class += (own_class,)
        plans.append(plan)
    return shape_class, call, plans


def strides(keys: Tensor, values: Tensor) -> dict[str, int]:
    """`key_row`, `key_head`, `key_slot` and the same for values. A span's tensors have no axes for rows and heads."""
    return {
        f"{side}_{axis}": stride
        for side, tensor in (("key", keys), ("value", values))
        for axis, stride in zip(("row", "head", "slot"), (0, 0, *tensor.stride())[-4:-1], strict=True)
    }


def packing(span: Span) -> dict[str, int]:
    """A packed span's bits, its groups of keys, and the groups of one value. Empty for a plain span."""
    slots = span.slots
    if not isinstance(slots, Packed):
        return {}
    groups = {"key_groups": len(slots.key_scale), "value_groups": slots.value_scale.shape[1]}
    return {"key_bits": slots.key_bits, "value_bits": slots.value_bits, **groups}


def tail_floors(kv: SegmentedKV, batch: Batch) -> list[int]:
    """Each row's first column in the tail that is neither left padding nor covered by a shifted span."""
    first = batch.length - kv.keys.shape[2]
    if kv.shift is None:
        return [max(start, first) for start in batch.starts]
    return [max(start, first, kv.spans[-1].stop + shift) for start, shift in zip(batch.starts, kv.shift, strict=True)]


def _call_class(arguments: Arguments) -> ShapeClass | None:
    """The shape class of a call apart from its spans, or None if a kernel cannot read it in place."""
    query, kv, batch, _, window, softcap, sinks = arguments
    rows, heads, tokens, width = query.shape
    _, kv_heads, slots, value_width = kv.values.shape
    tensors = [query, kv.keys, kv.values] if sinks is None else [query, kv.keys, kv.values, sinks]
    fits = (
        all(each.dtype in DTYPES and each.device == query.device and each.stride(-1) == 1 for each in tensors)
        and all(each.numel() and type(each) in (Tensor, torch.nn.Parameter) for each in tensors)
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


def _span_tensors(span: Span) -> list[Tensor | None]:
    slots, columns = span.slots, None if span.columns is None else span.columns.int().contiguous()
    if not isinstance(slots, Packed):
        return [slots.keys, slots.values, columns, None, None, None, None, None]
    rest = slots.key_zero, slots.key_scale, slots.group_starts, slots.value_zero, slots.value_scale
    return [slots.keys, slots.values, columns, *(each.contiguous() for each in rest)]


def _span_class(span: Span, tensors: list[Tensor | None]) -> ShapeClass | None:
    """The shape class of a span, or None if a kernel cannot read it in place."""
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
