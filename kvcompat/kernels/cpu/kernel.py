"""Split-KV attention for a few tokens, compiled by Numba once for all shapes and dtypes.

A job is one key-value head of one segment, with all the queries that read it, its lanes. The jobs' slots are dealt into
equal shares, one for each thread. A thread runs each lane's online softmax over a block of slots at a time, which it
reads in place or unpacks into its first-level cache. The shares are then merged by log-sum-exp, in a fixed order.

Scores are in base two. All memory is reached through addresses, so nothing is specialised on a type.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators
# mypy: disable-error-code="import-untyped, import-not-found, attr-defined, misc"

import inspect
import math
import zlib

import numpy as np
from numba import cfunc, from_dtype, types
from numba.extending import register_jitable

from kvcompat.kernels.cpu import products, records, simd
from kvcompat.kernels.cpu.products import BLOCK, TILE
from kvcompat.kernels.cpu.simd import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    LANES,
    fma,
    full,
    get_float,
    get_int,
    load,
    put_float,
    store,
)

SLOT_COST = 3
"""Fetching and converting a slot costs as much as attending to it with this many lanes."""
SHARE_COST = 200_000
"""The least work, in lanes x slots x channels, that is worth another thread."""
LOG2_E = math.log2(math.e)
UNTOUCHED, LOWEST = -math.inf, -3e38


def _integers(names):
    return np.dtype([(name, "i8") for name in names.split()])


_TEAM = _integers("claimed call jobs shares cost queries memory share_bytes state_bytes states block weights")
"""What the threads of one call have in common. The jobs follow it.

`memory` has `share_bytes` for each share. Those start with each lane's highest score, and the last three fields are the
offsets of the rest. A lane's state is its output, not yet divided, and then `BLOCK` partial sums of its weights.
"""
_JOB = _integers("segment owner head first length low slot_cost")
"""`first` is the head's first slot in its segment, and `low` the first of its own that any lane sees."""
_LANE = _integers("query state peak low high real last_column")
"""Three addresses, the slots that the lane sees, and its row of the padding mask, indexed by a slot's column."""
call_at, segment_at, team_at, job_at, lane_at = (
    simd.record_reader(from_dtype(each)) for each in (records.CALL.dtype, records.SEGMENT.dtype, _TEAM, _JOB, _LANE)
)
CALL_BYTES, SEGMENT_BYTES = records.CALL.dtype.itemsize, records.SEGMENT.dtype.itemsize
TEAM_BYTES, JOB_BYTES, LANE_BYTES = _TEAM.itemsize, _JOB.itemsize, _LANE.itemsize
STATE_FIELD = 8 * _LANE.names.index("state")
malloc = types.ExternalFunction("malloc", types.int64(types.int64))
free = types.ExternalFunction("free", types.void(types.int64))
compiled = register_jitable(error_model="numpy", no_cfunc_wrapper=True)
inlined = register_jitable(error_model="numpy", no_cfunc_wrapper=True, forceinline=True)


@inlined
def round_up(number, unit):
    return (number + unit - 1) & -unit


@inlined
def item_size(kind):
    return 4 if kind == FLOAT32 else 2


@inlined
def read_any(address, index, kind, count):
    if kind == FLOAT32:
        return simd.read_some(address + 4 * index, FLOAT32, count)
    if kind == BFLOAT16:
        return simd.read_some(address + 2 * index, BFLOAT16, count)
    return simd.read_some(address + 2 * index, FLOAT16, count)


@inlined
def pitch_of(width):
    """The bytes from one slot of a block to the next. It leaves room for a whole vector at any channel."""
    return 4 * (round_up(width, LANES) + LANES)


@compiled
def fill_plain(block, source, stride, kind, width, count):
    whole, pitch = width & -LANES, pitch_of(width)
    for channel in range(0, whole, LANES):
        target = block + 4 * channel
        if kind == FLOAT32:
            for slot in range(count):
                store(target + slot * pitch, simd.read(source + 4 * channel + slot * stride, FLOAT32))
        elif kind == BFLOAT16:
            for slot in range(count):
                store(target + slot * pitch, simd.read(source + 2 * channel + slot * stride, BFLOAT16))
        else:
            for slot in range(count):
                store(target + slot * pitch, simd.read(source + 2 * channel + slot * stride, FLOAT16))
    if whole < width:
        for slot in range(count):
            store(block + 4 * whole + slot * pitch, read_any(source + slot * stride, whole, kind, width - whole))


@compiled
def fill_packed(block, source, stride, bits, width, count, zeros, scales, kind, groups, spare):
    """Dequantise slots, a run of channels at a time. What a run writes past its end, the next one overwrites.

    Keys have no `groups`, but a scale for each channel. Values have a scale for each slot and group.
    """
    half = round_up(count * groups, LANES)
    spare_scales = spare + 4 * half
    for index in range(0, count * groups, LANES):
        store(spare + 4 * index, read_any(zeros, index, kind, count * groups - index))
        store(spare_scales + 4 * index, read_any(scales, index, kind, count * groups - index))
    # The scales that the next block needs: a miss on them costs as much as unpacking.
    size = (count * groups if groups else width) * item_size(kind)
    products.prefetch(zeros + (size if groups else 2 * size), size)
    products.prefetch(scales + (size if groups else 2 * size), size)
    low_bits = 2 if bits == 3 else bits
    low_bytes, high_bytes = (width * low_bits + 7) >> 3, (width + 7) >> 3 if bits == 3 else width
    group_width, pitch = width // max(groups, 1), pitch_of(width)
    channel = low_at = high_at = low_shift = high_shift = group = 0
    while channel < width:
        size = min(LANES, low_bytes - low_at, high_bytes - high_at, (group + 1) * group_width - channel)
        target, low, mask = block + 4 * channel, source + low_at, ((1 << low_bits) - 1) << low_shift
        unit = np.float32(1) / np.float32(1 << low_shift)  # multiplying by it saves shifting the codes
        zero = scale = full(0.0, LANES)
        if groups == 0:
            zero, scale = read_any(zeros, channel, kind, size), read_any(scales, channel, kind, size) * unit
        if size == LANES and bits != 3 and groups == 0:
            for slot in range(count):
                store(target + slot * pitch, fma(simd.read_bits(low + slot * stride, mask), scale, zero))
        elif size == LANES and bits != 3:
            number = spare + 4 * group
            for _ in range(count):
                store(target, fma(simd.read_bits(low, mask), get_float(number, half), get_float(number, 0)))
                target, low, number = target + pitch, low + stride, number + 4 * groups
        else:
            high, high_unit = source + low_bytes + high_at, np.float32(4 << low_shift) / np.float32(1 << high_shift)
            for slot in range(count):
                codes = simd.read_some_bits(low + slot * stride, mask, size)
                if bits == 3:
                    codes = fma(simd.read_some_bits(high + slot * stride, 1 << high_shift, size), high_unit, codes)
                if groups:
                    at = slot * groups + group
                    zero, scale = full(get_float(spare, at), LANES), full(get_float(spare_scales, at), LANES)
                store(target + slot * pitch, fma(codes, scale, zero))
        channel, low_at, high_at = channel + size, low_at + size, high_at + size
        if low_at == low_bytes:
            low_at, low_shift = 0, low_shift + low_bits
            for at in range(spare_scales, spare_scales + 4 * count * groups, 4 * LANES):
                store(at, load(at, LANES) * (1 / (1 << low_bits)))
        if high_at == high_bytes:
            high_at, high_shift = 0, high_shift + 1
        if channel == (group + 1) * group_width:
            group += 1
    if width & (LANES - 1):
        for slot in range(count):
            store(block + 4 * width + slot * pitch, full(0.0, LANES))


@compiled
def first_visible(call, segment, first, length, row, token):
    """The first of a head's slots that is neither left padding nor before the token's window."""
    column = call.length - call.tokens + token + 1 - call.window
    if segment.head_table == 0:
        column = max(column, get_int(call.row_table, 3 * row + 2))
    else:
        column = max(column, get_int(call.row_table, 3 * row)) - get_int(call.row_table, 3 * row + 1)
    if segment.columns == 0 or column <= segment.start:
        return min(max(column - segment.start, 0), length)
    low, high = 0, length
    while low < high:
        middle = (low + high) >> 1
        if simd.get_int32(segment.columns, first + middle) < column:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def weigh(lane, weights, width, start, stop):
    """Turn a lane's scores into weights, and bring its running sums to their scale."""
    scores = load(weights, BLOCK)
    if start > 0 or stop < BLOCK:
        scores = simd.hide_outside(scores, start, stop)
    peak = get_float(lane.peak, 0)
    if simd.exceeds(scores, peak):
        higher = simd.largest(scores)
        decay = simd.exp2(full(peak - higher, LANES))
        for at in range(lane.state, lane.state + 4 * (BLOCK + width), 4 * LANES):
            store(at, load(at, LANES) * decay)
        peak = higher
        put_float(lane.peak, 0, peak)
    scores = simd.exp2(scores + -peak)
    store(weights, scores)
    store(lane.state + 4 * width, load(lane.state + 4 * width, BLOCK) + scores)


@inlined
def reads_in_place(kind, lanes, width, count):
    """Whether plain slots need no block. With many lanes it pays to convert them once; a part of a vector is padded."""
    return count == BLOCK and width % LANES == 0 and (kind == FLOAT32 or lanes <= 2 * TILE)


@compiled
def list_lanes(team, job, memory, table, lanes):
    """Describe the job's lanes in `table`, and clear the sums of those that are new to this share."""
    call, segment = call_at(team.call), segment_at(job.segment)
    per_row = call.group * call.tokens
    for index in range(lanes):
        lane, token = lane_at(table + index * LANE_BYTES), index % call.tokens
        row = (job.owner * lanes + index) // per_row
        number = (row * call.kv_heads + job.head) * per_row + index % per_row
        lane.query = team.queries + 4 * number * round_up(call.key_width, LANES)
        lane.state, lane.peak = memory + team.states + number * team.state_bytes, memory + 4 * number
        lane.low = first_visible(call, segment, job.first, job.length, row, token)
        lane.high = job.length if segment.head_table else job.length - call.tokens + token + 1
        shift = get_int(call.row_table, 3 * row + 1) if segment.head_table else 0
        lane.real, lane.last_column = call.non_pad_mask + row * call.length + shift, call.length - 1 - shift
        if get_float(lane.peak, 0) == UNTOUCHED:
            put_float(lane.peak, 0, LOWEST)
            for at in range(lane.state, lane.state + team.state_bytes, 4 * LANES):
                store(at, full(0.0, LANES))


@compiled
def score_block(segment, keys, first, count, group, width, block, table, lanes, scores):
    """Score the `count` slots from `first` on. Takes and returns the group of packed keys that the next slot is in."""
    stride, kind = segment.key_slot, segment.key_kind
    source, numbers, pitch, done = keys + first * stride, block, pitch_of(width), 0
    while segment.key_bits and done < count:
        left = get_int(segment.group_starts, group + 1) - first - done
        some, offset = min(left, count - done), group * width * item_size(kind)
        zeros, scales, target = segment.key_zero + offset, segment.key_scale + offset, block + done * pitch
        fill_packed(target, source + done * stride, stride, segment.key_bits, width, some, zeros, scales, kind, 0, 0)
        done, group = done + some, group + (some == left)
    if segment.key_bits:
        kind = FLOAT32
    elif reads_in_place(kind, lanes, width, count):
        numbers, pitch = source, stride
    else:
        fill_plain(block, source, stride, kind, width, count)
        kind = FLOAT32
    ahead, fetch = source + BLOCK * stride, stride if stride <= 4 * width else 0
    for lane in range(0, lanes, TILE):
        queries, own, some = table + lane * LANE_BYTES, scores + 4 * BLOCK * lane, min(lanes - lane, TILE)
        products.score(kind, some, queries, LANE_BYTES, own, numbers, pitch, width, count, ahead, 0 if lane else fetch)
    return group


@compiled
def add_block(segment, values, first, count, width, block, table, lanes, weights):
    """Add the `count` values from the slot `first` on, weighted, to the lanes' outputs."""
    stride, kind, groups = segment.value_slot, segment.value_kind, segment.value_groups
    source, numbers, pitch, padded = values + first * stride, block, pitch_of(width), round_up(width, LANES)
    if groups:
        offset, spare = first * groups * item_size(kind), block + BLOCK * pitch
        zeros, scales = segment.value_zero + offset, segment.value_scale + offset
        fill_packed(block, source, stride, segment.value_bits, width, count, zeros, scales, kind, groups, spare)
        kind = FLOAT32
    elif reads_in_place(kind, lanes, width, count):
        numbers, pitch = source, stride
    else:
        fill_plain(block, source, stride, kind, width, count)
        kind = FLOAT32
    for at in range(block + count * pitch, block + round_up(count, 4) * pitch, 4 * LANES):
        store(at, full(0.0, LANES))
    ahead, fetch = source + BLOCK * stride, stride if stride <= 4 * width else 0
    for lane in range(0, lanes, TILE):
        states, own, some = table + lane * LANE_BYTES + STATE_FIELD, weights + 4 * BLOCK * lane, min(lanes - lane, TILE)
        products.accumulate(kind, some, states, LANE_BYTES, own, numbers, pitch, padded, count, ahead, fetch)
        fetch = 0


@compiled
def run_job(team, job, memory, start, stop):
    """Attend to the job's slots from `start` to `stop`."""
    call, segment = call_at(team.call), segment_at(job.segment)
    lanes, softcap = call.rows // segment.owners * call.group * call.tokens, np.float32(call.softcap * LOG2_E)
    block, weights = memory + team.block, memory + team.weights
    table = weights + 4 * BLOCK * lanes
    list_lanes(team, job, memory, table, lanes)
    keys = segment.keys + job.owner * segment.key_row + job.head * segment.key_head
    values = segment.values + job.owner * segment.value_row + job.head * segment.value_head
    group, last = 0, segment.key_groups
    while last - group > 1:
        middle = (group + last) >> 1
        if get_int(segment.group_starts, middle) <= job.first + start:
            group = middle
        else:
            last = middle

    for at in range(start, stop, BLOCK):
        first, count = job.first + at, min(BLOCK, stop - at)
        group = score_block(segment, keys, first, count, group, call.key_width, block, table, lanes, weights)
        for index in range(lanes):
            lane, own = lane_at(table + index * LANE_BYTES), weights + 4 * BLOCK * index
            if softcap:  # tanh(x) = (exp(2x) - 1) / (exp(2x) + 1)
                grown = simd.exp2(simd.clamp(load(own, BLOCK) * (2 * LOG2_E / softcap), 60.0))
                store(own, (grown + -1.0) / (grown + 1.0) * softcap)
            for slot in range(count if call.non_pad_mask else 0):
                column = simd.get_int32(segment.columns, first + slot) if segment.columns else segment.start + at + slot
                if column < 0 or column > lane.last_column or not simd.get_byte(lane.real, column):
                    put_float(own, slot, -math.inf)
            weigh(lane, own, round_up(call.value_width, LANES), lane.low - at, min(lane.high - at, count))
        add_block(segment, values, first, count, call.value_width, block, table, lanes, weights)


@compiled
def run_shares(address):
    """What each thread does. OpenMP may start fewer threads than it was asked for, so they claim the shares."""
    team = team_at(address)
    call = call_at(team.call)
    while True:
        share = simd.count_up(address)
        if share >= team.shares:
            return
        memory = team.memory + share * team.share_bytes
        for lane in range(call.rows * call.kv_heads * call.group * call.tokens):
            put_float(memory, lane, UNTOUCHED)
        begin, end = team.cost * share // team.shares, team.cost * (share + 1) // team.shares
        for index in range(team.jobs):
            job = job_at(address + TEAM_BYTES + index * JOB_BYTES)
            slots = job.length - job.low
            start, stop = max(begin, 0) // job.slot_cost, min(max(end, 0) // job.slot_cost, slots)
            if start < stop:
                run_job(team, job, memory, job.low + start, job.low + stop)
            begin, end = begin - slots * job.slot_cost, end - slots * job.slot_cost


@compiled
def list_jobs(address, jobs):
    """Write the call's jobs to `jobs`, and return what they cost together."""
    call, cost = call_at(address), 0
    for index in range(call.spans + 1):
        at = address + CALL_BYTES + index * SEGMENT_BYTES
        segment = segment_at(at)
        fanout = call.rows // segment.owners
        for head in range(segment.owners * call.kv_heads):
            job, jobs = job_at(jobs), jobs + JOB_BYTES
            job.segment, job.owner, job.head = at, head // call.kv_heads, head % call.kv_heads
            job.first = get_int(segment.head_table, 2 * head) if segment.head_table else 0
            job.low = job.length = get_int(segment.head_table, 2 * head + 1) if segment.head_table else segment.slots
            for row in range(job.owner * fanout, (job.owner + 1) * fanout):
                job.low = min(job.low, first_visible(call, segment, job.first, job.length, row, 0))
            job.slot_cost = SLOT_COST + fanout * call.group * call.tokens
            cost += (job.length - job.low) * job.slot_cost
    return cost


@compiled
def merge(team, lane, head, output):
    """Join what the shares found for one lane, and write it to the address `output`."""
    call = call_at(team.call)
    state = team.states + lane * team.state_bytes
    stop = team.memory + team.shares * team.share_bytes
    sink = np.float32(-math.inf)
    if call.sinks:
        sink = np.float32(simd.total(read_any(call.sinks, head, call.sinks_kind, 1)) * LOG2_E)
    peak = max(sink, np.float32(LOWEST))
    for memory in range(team.memory, stop, team.share_bytes):
        peak = max(peak, get_float(memory, lane))
    total, sums = simd.largest(simd.exp2(full(sink - peak, LANES))), team.queries  # the queries are done with
    for channel in range(0, call.value_width, LANES):
        store(sums + 4 * channel, full(0.0, LANES))
    for memory in range(team.memory, stop, team.share_bytes):
        if get_float(memory, lane) != UNTOUCHED:
            weight = simd.exp2(full(get_float(memory, lane) - peak, LANES))
            total += simd.total(load(memory + state + team.state_bytes - 4 * BLOCK, BLOCK)) * simd.largest(weight)
            for at in range(0, 4 * call.value_width, 4 * LANES):
                store(sums + at, fma(load(memory + state + at, LANES), weight, load(sums + at, LANES)))
    for channel in range(0, call.value_width, LANES):
        result, count = load(sums + 4 * channel, LANES) * (1 / total if total else 0.0), call.value_width - channel
        if call.kind == FLOAT32:
            simd.write_some(output + 4 * channel, FLOAT32, count, result)
        elif call.kind == BFLOAT16:
            simd.write_some(output + 2 * channel, BFLOAT16, count, result)
        else:  # a rounded scale can carry the highest code past the largest number; `result * 0` keeps an overflow NaN
            simd.write_some(output + 2 * channel, FLOAT16, count, fma(result, 0.0, simd.clamp(result, 65504.0)))


@compiled
def run_call(address):
    """False if there is no memory."""
    call = call_at(address)
    heads, padded = call.kv_heads * call.group, round_up(call.key_width, LANES)
    lanes, jobs = call.rows * heads * call.tokens, 0
    for index in range(call.spans + 1):
        jobs += segment_at(address + CALL_BYTES + index * SEGMENT_BYTES).owners * call.kv_heads
    common = malloc(TEAM_BYTES + jobs * JOB_BYTES)
    if common == 0:
        return False
    team = team_at(common)
    team.claimed, team.call, team.jobs, team.cost = 0, address, jobs, list_jobs(address, common + TEAM_BYTES)
    team.shares = max(min(call.threads, team.cost * call.key_width // SHARE_COST), 1)
    team.state_bytes = 4 * (BLOCK + round_up(call.value_width, LANES))
    widest = pitch_of(max(call.key_width, call.value_width))
    team.states = round_up(4 * lanes, 64)
    team.block = team.states + lanes * team.state_bytes
    team.weights = team.block + 3 * BLOCK * widest  # after the block come the scales and zeros of its values
    team.share_bytes = round_up(team.weights + lanes // call.kv_heads * (4 * BLOCK + LANE_BYTES), 128)
    query_bytes = round_up(max(4 * lanes * padded, widest), 128)
    memory = malloc(128 + query_bytes + team.shares * team.share_bytes)
    if memory == 0:
        free(common)
        return False
    team.queries = round_up(memory, 128)
    team.memory = team.queries + query_bytes

    for lane in range(lanes):
        row, head, token = lane // (heads * call.tokens), lane // call.tokens % heads, lane % call.tokens
        first = row * call.query_row + head * call.query_head + token * call.query_token
        for channel in range(0, padded, LANES):
            numbers = read_any(call.query, first + channel, call.kind, call.key_width - channel)
            store(team.queries + 4 * (lane * padded + channel), numbers * (call.scale * LOG2_E))
    simd.run_team(call.parallel, call.work, common, call.threads if team.shares > 1 else 1)
    for lane in range(lanes):
        row, head, token = lane // (heads * call.tokens), lane // call.tokens % heads, lane % call.tokens
        first = ((row * call.tokens + token) * heads + head) * call.value_width
        merge(team, lane, head, call.output + first * item_size(call.kind))
    free(memory)
    free(common)
    return True


def entry_points():
    """`run_call` and `run_shares` as C functions, from Numba's cache on disk if they are there."""
    # The cache watches only this file. It tells closures apart, so this one holds a checksum of the others.
    sources = inspect.getsource(products) + inspect.getsource(simd)
    checksum = zlib.crc32(f"{sources}{records.CALL}{records.SEGMENT}".encode()) + 1

    def attend(address):
        return checksum * run_call(address)

    def work(address):
        run_shares(address)
        return checksum

    def build(cache):
        return [cfunc(types.int64(types.int64), cache=cache, error_model="numpy")(each) for each in (attend, work)]

    try:
        return build(cache=True)
    except (RuntimeError, OSError):  # there is no folder to write to
        return build(cache=False)
