"""Split-KV attention for a few tokens, in Triton: `attend_split` for each segment, and then `merge`.

A program takes one split of one key-value head's slots, for a tile of the queries that read it, its lanes. Rows' starts
and the length are read on the device, so a captured graph stays right as tokens arrive.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# mypy: disable-error-code="import-untyped, import-not-found"

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3e38)


@triton.jit
def _read_codes(slots, channels, live, WIDTH: tl.constexpr, BITS: tl.constexpr):
    """The codes that `pack` laid out in the bytes at `slots`."""
    size: tl.constexpr = (WIDTH * BITS + 7) // 8
    packed = tl.load(slots[:, None] + (channels % size)[None, :], live, 0).to(tl.int32)
    return (packed >> (channels // size * BITS)[None, :]) & ((1 << BITS) - 1)


@triton.jit
def _dequantise(slots, channels, live, zeros, scales, WIDTH: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr):
    if BITS == 3:
        high = _read_codes(slots + (WIDTH + 3) // 4, channels, live, WIDTH, 1)
        codes = _read_codes(slots, channels, live, WIDTH, 2) + 4 * high
    else:
        codes = _read_codes(slots, channels, live, WIDTH, BITS)
    numbers = codes.to(tl.float32) * tl.load(scales, live, 0.0).to(tl.float32) + tl.load(zeros, live, 0.0).to(
        tl.float32
    )
    if tl.float16 == DTYPE:  # a rounded scale can carry the highest code past the largest number
        numbers = tl.clamp(numbers, -65504.0, 65504.0, tl.PropagateNan.ALL)
    return numbers


@triton.jit(
    do_not_specialize=["start", "slots", "key_groups", "window", "covered", "mask_width", "parts", "first_part"]
)
def attend_split(
    # The segment. The tail has no `head_table`, and what a span lacks is None.
    keys,
    values,
    columns,
    key_zero,
    key_scale,
    group_starts,
    value_zero,
    value_scale,
    head_table,
    key_row,
    key_head,
    key_slot,
    value_row,
    value_head,
    value_slot,
    start,
    slots,
    key_groups,
    fanout,
    # The call.
    query,
    outputs,
    lses,
    bounds,
    shifts,
    non_pad_mask,
    query_row,
    query_head,
    query_token,
    kv_heads,
    group,
    tokens,
    window,
    covered,
    mask_width,
    parts,
    first_part,
    scale,
    softcap,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    VALUE_GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write each lane's output and log-sum-exp over this split to the part `first_part + split`."""
    job, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    owner, kv_head, lanes = job // kv_heads, job % kv_heads, tl.program_id(2) * LANES + tl.arange(0, LANES)
    used = lanes < fanout * group * tokens
    lanes = tl.where(used, lanes, tl.program_id(2) * LANES)
    row, head, token = (
        owner * fanout + lanes // (group * tokens),
        kv_head * group + lanes // tokens % group,
        lanes % tokens,
    )
    key_channels, value_channels = tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
    in_key, in_value = (key_channels < KEY_WIDTH)[None, :], (value_channels < VALUE_WIDTH)[None, :]
    place = row * query_row + head * query_head + token * query_token
    queries = tl.load(query + place[:, None] + key_channels[None, :], in_key, 0.0)

    # Each lane sees the columns from `lowest` to `highest`. Those of a span are counted before their shift.
    length = tl.load(bounds + 1)
    highest = length - tokens + token
    lowest, shift = tl.maximum(tl.load(bounds + 2 * row), highest + 1 - window), tl.zeros_like(row)
    if head_table is None:
        first, stop = 0, tl.minimum(length - start, slots)
        if shifts is not None:
            lowest = tl.maximum(lowest, covered + tl.load(shifts + row))
    else:
        first, stop = tl.load(head_table + 2 * job), tl.load(head_table + 2 * job + 1)
        if shifts is not None:
            shift = tl.load(shifts + row)
        lowest, highest = lowest - shift, highest - shift
    begin = tl.zeros_like(stop)
    if columns is None:
        begin = tl.minimum(tl.maximum(tl.min(lowest, 0) - start, 0), stop)
    share = tl.cdiv(tl.cdiv(stop - begin, tl.num_programs(1)), BLOCK) * BLOCK
    begin += split * share
    stop = tl.minimum(begin + share, stop)

    key_group = tl.zeros_like(stop)
    if KEY_BITS:
        last = key_group + key_groups
        while last - key_group > 1:
            middle = (key_group + last) // 2
            reached = tl.load(group_starts + middle) <= first + begin
            key_group, last = tl.where(reached, middle, key_group), tl.where(reached, last, middle)

    keys += owner * key_row + kv_head * key_head
    values += owner * value_row + kv_head * value_head
    peak, total = tl.full([LANES], LOWEST, tl.float32), tl.zeros([LANES], tl.float32)
    output = tl.zeros([LANES, VALUE_TILE], tl.float32)
    for offset in range(begin, stop, BLOCK):
        own = offset + tl.arange(0, BLOCK)
        slot, live = first + own.to(tl.int64), own < stop
        key_rows, value_rows = keys + slot * key_slot, values + slot * value_slot
        live_keys, live_values = live[:, None] & in_key, live[:, None] & in_value
        if KEY_BITS:
            later = key_group + 1 + tl.arange(0, BLOCK)  # a block has at most as many groups as slots
            later_starts = tl.load(group_starts + later, later < key_groups, 2**62)
            groups = key_group + tl.sum((later_starts[None, :] <= slot[:, None]).to(tl.int32), 1)
            key_group = tl.max(groups, 0)
            at = groups[:, None] * KEY_WIDTH + key_channels[None, :]
            key_block = _dequantise(
                key_rows, key_channels, live_keys, key_zero + at, key_scale + at, KEY_WIDTH, KEY_BITS, queries.dtype
            )
            at = slot[:, None] * VALUE_GROUPS + (value_channels // (VALUE_WIDTH // VALUE_GROUPS))[None, :]
            zeros, scales = value_zero + at, value_scale + at
            value_block = _dequantise(
                value_rows, value_channels, live_values, zeros, scales, VALUE_WIDTH, VALUE_BITS, queries.dtype
            )
        else:
            key_block = tl.load(key_rows[:, None] + key_channels[None, :], live_keys, 0.0)
            value_block = tl.load(value_rows[:, None] + value_channels[None, :], live_values, 0.0)

        scores = tl.dot(queries, tl.trans(key_block.to(queries.dtype)), input_precision="ieee") * scale
        if softcap is not None:
            scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap
        column = start + own if columns is None else tl.load(columns + slot, live, 0)
        visible = live[None, :] & (column[None, :] >= lowest[:, None]) & (column[None, :] <= highest[:, None])
        if non_pad_mask is not None:
            marks = non_pad_mask + row[:, None] * mask_width + column[None, :] + shift[:, None]
            visible &= tl.load(marks, visible, 0) != 0
        scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        added = tl.dot(weights.to(queries.dtype), value_block.to(queries.dtype), input_precision="ieee")
        peak, total, output = higher, total * decay + tl.sum(weights, 1), output * decay[:, None] + added

    total = tl.where(total == 0, 1.0, total)
    part = ((row * tokens + token) * kv_heads * group + head) * parts + first_part + split
    places = outputs + part[:, None] * VALUE_WIDTH + value_channels[None, :]
    tl.store(places, output / total[:, None], used[:, None] & in_value)
    tl.store(lses + part, peak + tl.log(total), used)


@triton.jit(do_not_specialize=["parts"])
def merge(outputs, lses, sinks, result, heads, parts, WIDTH: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr):
    """Join one query's parts, and its head's sink, by log-sum-exp."""
    lane, channels = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    peak, total, output = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32), tl.zeros([TILE], tl.float32)
    if sinks is not None:
        peak, total = tl.maximum(peak, tl.load(sinks + lane % heads).to(tl.float32)), total + 1
    for offset in range(0, parts, BLOCK):
        own = offset + tl.arange(0, BLOCK)
        part, live = lane * parts + own, own < parts
        lse = tl.load(lses + part, live, -float("inf"))
        higher = tl.maximum(peak, tl.max(lse, 0))
        weights, decay = tl.exp(lse - higher), tl.exp(peak - higher)
        block = tl.load(outputs + part[:, None] * WIDTH + channels[None, :], live[:, None] & (channels < WIDTH), 0.0)
        output = output * decay + tl.sum(block * weights[:, None], 0)
        peak, total = higher, total * decay + tl.sum(weights, 0)
    tl.store(result + lane * WIDTH + channels, output / total, channels < WIDTH)
