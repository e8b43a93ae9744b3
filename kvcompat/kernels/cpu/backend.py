"""Hands a call to the Numba kernel, which runs on torch's own OpenMP threads."""

import ctypes
import os
import struct
from array import array
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kvcompat.kernels import layout
from kvcompat.kernels.cpu import kernel, simd
from kvcompat.kernels.cpu.records import CALL, SEGMENT
from kvcompat.storage.batch import Batch
from kvcompat.storage.codec import Packed
from kvcompat.storage.span import SegmentedKV, Span

if not simd.SUPPORTED:
    raise ImportError("the Numba kernel needs AVX2 or 64-bit ARM")

KINDS = {torch.float32: simd.FLOAT32, torch.bfloat16: simd.BFLOAT16, torch.float16: simd.FLOAT16}


def _find_openmp() -> int:
    """The address of `GOMP_parallel` in the runtime that torch uses, or 0. A second pool would compete with torch's."""
    for library in Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"):
        if parallel := getattr(ctypes.CDLL(str(library)), "GOMP_parallel", None):
            return ctypes.cast(parallel, ctypes.c_void_p).value or 0
    return 0


_compiled_attend, _compiled_work = kernel.entry_points()  # type: ignore[no-untyped-call]
_run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(_compiled_attend.address)
_parallel = _find_openmp()
_has_threads = bool(_parallel)
_pack_call, _pack_segment = (struct.Struct(f"{len(each.changing)}q").pack for each in (CALL, SEGMENT))


def _lose_threads() -> None:
    """OpenMP's threads do not survive a fork, and it would wait for them for ever."""
    global _has_threads
    _has_threads = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lose_threads)


class CallPlan(NamedTuple):
    shape_class: tuple[object, ...]
    call: bytes
    tail: bytes
    non_pad_mask: Tensor | None
    row_table: "array[int]"


class SpanPlan(NamedTuple):
    shape_class: tuple[object, ...]
    record: bytes
    tensors: list[Tensor | None]
    heads: tuple[int, int, int]
    owners: int
    head_table: "array[int]"


def attend(
    query: Tensor,
    kv: SegmentedKV,
    batch: Batch,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, object] | None:
    """The output and the call's shape class, or None if the call is better left to torch."""
    spans, keys, values, shift = kv
    rows, heads, tokens, width = shape = query.shape
    _, kv_heads, _, value_width = value_shape = values.shape
    key = (
        *(shape, query.stride(), query.dtype, keys.shape, keys.stride(), keys.dtype, keys.is_cpu),
        *(value_shape, values.stride(), values.dtype, values.is_cpu, scale, window, softcap),
        shift and (shift, spans[-1].stop),
        sinks is not None and (sinks.shape, sinks.stride(), sinks.dtype, sinks.is_cpu),
    )
    plan: CallPlan | None = batch.plans.get(key, False)  # type: ignore[assignment]
    if plan is False:  # type: ignore[comparison-overlap]
        plan = batch.plans[key] = _plan_call(query, kv, batch, scale, window, softcap, sinks)
    if plan is None:
        return None

    shape_class, records = plan.shape_class, b""
    for span in spans:
        own: SpanPlan | None = span.plans.get(SpanPlan, False)  # type: ignore[assignment]
        if own is False:  # type: ignore[comparison-overlap]
            own = span.plans[SpanPlan] = _plan_span(span)
        if own is None or own.heads != (kv_heads, width, value_width) or rows % own.owners:
            return None
        addresses = []  # not planned, because sending a tensor to another process moves it
        for tensor in own.tensors:
            addresses.append(0 if tensor is None else tensor.data_ptr())
        records += _pack_segment(*addresses) + own.record
        if own.shape_class not in shape_class:
            shape_class += (own.shape_class,)

    output = query.new_empty((rows, tokens, heads, value_width))
    call = _pack_call(
        query.data_ptr(),
        output.data_ptr(),
        0 if sinks is None else sinks.data_ptr(),
        0 if plan.non_pad_mask is None else plan.non_pad_mask.data_ptr(),
        torch.get_num_threads() if _has_threads else 1,
        len(spans),
    )
    tail = _pack_segment(keys.data_ptr(), values.data_ptr(), 0, 0, 0, 0, 0, 0)
    if not _run(b"".join((call, plan.call, tail, plan.tail, records))):
        raise MemoryError("no memory for the attention kernel's partial results")
    return output, shape_class


def _plan_call(
    query: Tensor,
    kv: SegmentedKV,
    batch: Batch,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> CallPlan | None:
    shape_class = layout.call_class(query, kv, batch, window, softcap, sinks)
    rows, heads, tokens, width = query.shape
    _, kv_heads, slots, value_width = kv.values.shape
    if shape_class is None or (not _parallel and torch.get_num_threads() > 2):  # torch would use them all
        return None
    per_row = zip(batch.starts, kv.shift or (0,) * rows, layout.tail_floors(kv, batch), strict=True)
    row_table = array("q", chain.from_iterable(per_row))
    call = CALL.pack(
        rows=rows,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        tokens=tokens,
        key_width=width,
        value_width=value_width,
        length=batch.length,
        window=window or batch.length,
        scale=scale,
        softcap=softcap or 0,
        kind=KINDS[query.dtype],
        query_row=query.stride(0),
        query_head=query.stride(1),
        query_token=query.stride(2),
        sinks_kind=0 if sinks is None else KINDS[sinks.dtype],
        row_table=row_table.buffer_info()[0],
        parallel=_parallel,
        work=_compiled_work.address,
    )
    tail = SEGMENT.pack(owners=rows, start=batch.length - slots, slots=slots, **_describe(kv.keys, kv.values))
    non_pad_mask = None if batch.non_pad_mask is None else batch.non_pad_mask.to("cpu", torch.bool).contiguous()
    return CallPlan(shape_class, call, tail, non_pad_mask, row_table)


def _plan_span(span: Span) -> SpanPlan | None:
    slots, tensors = span.slots, layout.span_tensors(span)
    shape_class = layout.span_class(span, tensors)
    if shape_class is None or not slots.keys.is_cpu:
        return None
    head_table, fields = array("q", chain(*zip(span.starts, span.lengths, strict=True))), _describe(*tensors[:2])  # type: ignore[arg-type]
    if isinstance(slots, Packed):
        fields |= {"key_kind": KINDS[slots.key_scale.dtype], "value_kind": KINDS[slots.value_scale.dtype]}
        fields |= {"key_bits": slots.key_bits, "value_bits": slots.value_bits}
        fields |= {"key_groups": len(slots.key_scale), "value_groups": slots.value_scale.shape[1]}
    record = SEGMENT.pack(owners=span.rows, start=span.start, head_table=head_table.buffer_info()[0], **fields)
    return SpanPlan(shape_class, record, tensors, span.heads, span.rows, head_table)


def _describe(keys: Tensor, values: Tensor) -> dict[str, int]:
    """The dtypes and strides of a tail's tensors, or of a span's, which have only the last two axes."""
    fields = {}
    for side, tensor in (("key", keys), ("value", values)):
        fields[f"{side}_kind"] = KINDS.get(tensor.dtype, 0)
        for axis, stride in zip(("slot", "head", "row"), tensor.stride()[-2::-1], strict=False):
            fields[f"{side}_{axis}"] = stride * tensor.element_size()
    return fields
