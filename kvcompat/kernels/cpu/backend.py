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
from kvcompat.kernels.layout import Arguments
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
    output_shape: tuple[int, int, int, int]
    call: bytes
    tail: bytes
    non_pad_mask: Tensor | None
    row_table: "array[int]"


class SpanPlan(NamedTuple):
    record: bytes
    tensors: list[Tensor | None]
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
    """The output and the call's shape class, or None if the call is left to torch."""
    plans = layout.planned(_plan_call, _plan_span, (query, kv, batch, scale, window, softcap, sinks))
    if plans is None:
        return None
    shape_class, plan, spans = plans
    records = b""
    for span in spans:
        addresses = []  # not planned, because sending a tensor to another process moves it
        for tensor in span.tensors:
            addresses.append(0 if tensor is None else tensor.data_ptr())
        records += _pack_segment(*addresses) + span.record

    output = query.new_empty(*plan.output_shape)
    call = _pack_call(
        query.data_ptr(),
        output.data_ptr(),
        0 if sinks is None else sinks.data_ptr(),
        0 if plan.non_pad_mask is None else plan.non_pad_mask.data_ptr(),
        torch.get_num_threads() if _has_threads else 1,
        len(spans),
    )
    tail = _pack_segment(kv.keys.data_ptr(), kv.values.data_ptr(), 0, 0, 0, 0, 0, 0)
    if not _run(b"".join((call, plan.call, tail, plan.tail, records))):
        raise MemoryError("no memory for the attention kernel's partial results")
    return output, shape_class


def _plan_call(arguments: Arguments) -> CallPlan | None:
    query, kv, batch, scale, window, softcap, sinks = arguments
    rows, heads, tokens, width = query.shape
    _, kv_heads, slots, value_width = kv.values.shape
    if not _parallel and torch.get_num_threads() > 2:  # torch would use them all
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
    return CallPlan((rows, tokens, heads, value_width), call, tail, non_pad_mask, row_table)


def _plan_span(span: Span, tensors: list[Tensor | None]) -> SpanPlan:
    slots, head_table = span.slots, array("q", chain(*zip(span.starts, span.lengths, strict=True)))
    fields = _describe(slots.keys, slots.values) | layout.packing(span)
    if isinstance(slots, Packed):
        fields |= {"key_kind": KINDS[slots.key_scale.dtype], "value_kind": KINDS[slots.value_scale.dtype]}
    record = SEGMENT.pack(owners=span.rows, start=span.start, head_table=head_table.buffer_info()[0], **fields)
    return SpanPlan(record, tensors, head_table)


def _describe(keys: Tensor, values: Tensor) -> dict[str, int]:
    """The dtypes, and the strides in bytes."""
    fields = {"key_kind": KINDS.get(keys.dtype, 0), "value_kind": KINDS.get(values.dtype, 0)}
    for name, stride in layout.strides(keys, values).items():
        fields[name] = stride * (keys if name.startswith("key") else values).element_size()
    return fields
