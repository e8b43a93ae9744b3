"""Launches the Triton kernels. Once a step's plans are made, a call neither waits for the device nor copies to it."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvcompat.kernels import layout
from kvcompat.kernels.gpu import kernel
from kvcompat.kernels.layout import Arguments
from kvcompat.storage.batch import Batch
from kvcompat.storage.span import SegmentedKV, Span

MAX_WIDTH = 256
BLOCK_BYTES = 16_384
"""The size of a block of keys, which keeps a program's shared memory within that of every GPU from sm_80 on."""
PROGRAMS_PER_PROCESSOR, SHORTEST_SPLIT, MOST_SPLITS = 4, 128, 64
NO_WINDOW = 2**31 - 1


class Plan(NamedTuple):
    """Arguments of `attend_split` that are the same in every layer, or in every step."""

    arguments: dict[str, object]
    owners: int
    slots: int
    """The most that a head has, or can come to have."""


class CallPlan(NamedTuple):
    arguments: dict[str, object]
    tail: Plan
    programs: int
    """How many fill the device."""
    value_tile: int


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
    shape_class, call, spans = plans
    rows, heads, tokens, _ = query.shape
    _, kv_heads, _, width = kv.values.shape
    launches, parts = [], 0
    for segment in (*spans, call.tail):
        fanout = rows // segment.owners
        lanes = fanout * heads // kv_heads * tokens
        tile = 16 if lanes <= 16 else 32 if lanes <= 32 or call.value_tile > 128 else 64
        jobs, tiles = segment.owners * kv_heads, -(-lanes // tile)
        splits = max(min(call.programs // (jobs * tiles), segment.slots // SHORTEST_SPLIT, MOST_SPLITS), 1)
        own = {"keys": kv.keys, "values": kv.values, "fanout": fanout, "first_part": parts, "LANES": tile}
        launches.append(((jobs, splits, tiles), own | segment.arguments | call.arguments))
        parts += splits

    result = query.new_empty(rows, tokens, heads, width)
    outputs = query.new_empty(rows, tokens, heads, parts, width, dtype=torch.float32)
    lses = outputs.new_empty(rows, tokens, heads, parts)
    with torch.cuda.device(query.get_device()):
        for grid, arguments in launches:
            kernel.attend_split[grid](query=query, outputs=outputs, lses=lses, parts=parts, num_stages=2, **arguments)
        kernel.merge[(rows * tokens * heads,)](outputs, lses, sinks, result, heads, parts, width, call.value_tile, 16)
    return result, shape_class


def _plan_call(arguments: Arguments) -> CallPlan | None:
    query, kv, batch, scale, window, softcap, _ = arguments
    rows, heads, tokens, key_width = query.shape
    _, kv_heads, slots, value_width = kv.values.shape
    key_tile, value_tile = (max(1 << (width - 1).bit_length(), 16) for width in (key_width, value_width))
    if max(key_tile, value_tile) > MAX_WIDTH:
        return None
    device, mask = query.device, batch.non_pad_mask
    item = max(query.element_size(), kv.keys.element_size(), kv.values.element_size())
    call: dict[str, object] = {
        "bounds": batch.bounds.to(device),
        "shifts": None if kv.shift is None else torch.tensor(kv.shift).to(device, non_blocking=True),
        "covered": 0 if kv.shift is None else kv.spans[-1].stop,
        "non_pad_mask": None if mask is None else mask.to(device, torch.uint8).contiguous(),
        "mask_width": batch.length,
        **dict(zip(("query_row", "query_head", "query_token"), query.stride(), strict=False)),
        "kv_heads": kv_heads,
        "group": heads // kv_heads,
        "tokens": tokens,
        "window": min(window or NO_WINDOW, NO_WINDOW),
        "scale": float(scale),
        "softcap": softcap and float(softcap),
        "KEY_WIDTH": key_width,
        "VALUE_WIDTH": value_width,
        "KEY_TILE": key_tile,
        "VALUE_TILE": value_tile,
        "BLOCK": min(BLOCK_BYTES // (max(key_tile, value_tile) * item), 64),
    }
    tail = _segment(layout.strides(kv.keys, kv.values), batch.length - slots, slots)
    # Triton's interpreter runs on a CPU.
    processors = torch.cuda.get_device_properties(device).multi_processor_count if query.is_cuda else 4
    return CallPlan(
        call, Plan(tail, rows, min(slots, window or slots)), PROGRAMS_PER_PROCESSOR * processors, value_tile
    )


def _plan_span(span: Span, tensors: list[Tensor | None]) -> Plan:
    slots, packing = span.slots, layout.packing(span)
    head_table = torch.tensor([span.starts, span.lengths]).T.contiguous().to(slots.keys.device)
    arguments = _segment(layout.strides(slots.keys, slots.values), span.start, 0, **packing)
    arguments |= dict(zip(layout.SPAN_TENSORS, tensors, strict=True), head_table=head_table)
    return Plan(arguments, span.rows, max(span.lengths))


def _segment(
    strides: dict[str, int],
    start: int,
    slots: int,
    key_bits: int = 0,
    value_bits: int = 0,
    key_groups: int = 0,
    value_groups: int = 0,
) -> dict[str, object]:
    return {
        **dict.fromkeys((*layout.SPAN_TENSORS[2:], "head_table")),
        **strides,
        "start": start,
        "slots": slots,
        "key_groups": key_groups,
        "KEY_BITS": key_bits,
        "VALUE_BITS": value_bits,
        "VALUE_GROUPS": value_groups,
    }
