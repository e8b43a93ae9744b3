"""The two matrix products of attention, for up to four queries and a block of keys or values.

They are written as LLVM instructions, so that Python unrolls them and their sums stay in registers. While they compute,
they prefetch the block at `ahead`, whose slots are `stride` bytes apart.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators
# mypy: disable-error-code="import-untyped, import-not-found, attr-defined, misc"

from contextlib import contextmanager
from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kvcompat.kernels.cpu.simd import (
    BFLOAT16,
    F32,
    FLOAT16,
    FLOAT32,
    I8,
    I32,
    I64,
    LANES,
    at,
    call,
    emit_fma,
    emit_read,
    instruction,
    pick,
    spread,
)

BLOCK = 64
"""The slots that are converted and attended to at a time."""
TILE = 4
"""The most queries in one product."""
QUARTER = LANES // 4
_VECTOR, _BYTES = ir.VectorType(F32, LANES), 4 * LANES


@contextmanager
def _loop(builder, start, stop, step):
    """A loop that LLVM does not unroll, which would only make it slower to compile and to enter."""
    bounds = (I64(each) if isinstance(each, int) else each for each in (start, stop, step))
    with cgutils.for_range_slice(builder, *bounds) as (index, _):
        yield index
        latch = builder.basic_block
    module = builder.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = module.add_metadata([ir.MetaDataString(module, f"loop {len(module.metadata)}")])
    loop.operands = (loop, hint)  # a loop's node names itself first
    latch.terminator.set_metadata("llvm.loop", loop)


def _offset(builder, address, *terms):
    """The address plus the product of each pair of factors."""
    for term in terms:
        first, second = (I64(each) if isinstance(each, int) else each for each in term)
        address = builder.add(address, builder.mul(first, second))
    return address


def _load(builder, address, *terms, kind=_VECTOR):
    return builder.load(at(builder, _offset(builder, address, *terms), kind), align=4)


def _zeros(builder, count):
    return [cgutils.alloca_once_value(builder, ir.Constant(_VECTOR, None)) for _ in range(count)]


def _add_product(builder, sums, first, second):
    builder.store(emit_fma(builder, first, second, builder.load(sums)), sums)


def _prefetch(builder, start, size):
    with _loop(builder, start, builder.add(start, size), 64) as line:
        call(builder, "llvm.prefetch.p0", ir.VoidType(), at(builder, line, I8), I32(0), I32(3), I32(1))


prefetch = instruction(types.void)(_prefetch)


def _sum_each(builder, rows):
    """A vector of the sums of `LANES` vectors. The first two rounds stay within 128 bits, where shuffles are cheap."""
    for unit, reach in [(1, 4), (1, 4), (4, LANES), (4, LANES)][: LANES.bit_length() - 1]:
        places = [
            source + start + at for start in range(0, LANES, reach) for source in (0, LANES) for at in range(reach)
        ]
        halves = [[place for place in places if place // unit % 2 == odd] for odd in (0, 1)]
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [builder.fadd(*(pick(builder, first, half, second) for half in halves)) for first, second in pairs]
    return rows[0]


def _specialised(emit):
    """An instruction that branches to one copy of `emit` for each dtype and count of queries."""

    @instruction(types.void)
    def choose(builder, kind, count, table, entry, weights, block, pitch, width, slots, ahead, stride):
        done = builder.append_basic_block()
        switch = builder.switch(_offset(builder, count, (kind, TILE)), done)
        for its_kind, its_count in product((FLOAT32, BFLOAT16, FLOAT16), range(1, TILE + 1)):
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(I64(its_kind * TILE + its_count), builder.basic_block)
            emit(builder, its_kind, its_count, table, entry, weights, block, pitch, width, slots, ahead, stride)
            builder.branch(done)
        builder.position_at_end(done)

    return choose


@_specialised
def score(builder, kind, count, table, entry, scores, keys, pitch, width, slots, ahead, stride):
    """Write a row of `BLOCK` scores for each of `count` queries, whose addresses are every `entry` bytes of `table`."""
    queries = [_load(builder, table, (index, entry), kind=I64) for index in range(count)]
    step, item = TILE // count * QUARTER, 4 if kind == FLOAT32 else 2
    with _loop(builder, 0, slots, step) as slot:
        _prefetch(builder, _offset(builder, ahead, (slot, stride)), builder.mul(stride, I64(step)))
        sums, first = _zeros(builder, count * step), _offset(builder, keys, (slot, pitch))
        with _loop(builder, 0, width, LANES) as channel:
            own = [_load(builder, query, (4, channel)) for query in queries]
            for row in range(step):
                key = emit_read(builder, _offset(builder, first, (item, channel), (row, pitch)), kind, None)
                for index in range(count):
                    _add_product(builder, sums[index * step + row], key, own[index])
        rows = [builder.load(each) for each in sums]
        result = _sum_each(builder, rows + [ir.Constant(_VECTOR, None)] * (LANES - len(rows)))
        for index in range(count):
            part = pick(builder, result, range(index * step, (index + 1) * step))
            builder.store(
                part, at(builder, _offset(builder, scores, (4, slot), (4 * BLOCK, index)), part.type), align=4
            )


@_specialised
def accumulate(builder, kind, count, table, entry, weights, values, pitch, width, slots, ahead, stride):
    """Add the values, weighted, to `count` outputs, whose addresses are every `entry` bytes of `table`.

    `width` is a multiple of `LANES`. Weights and values are read up to a multiple of four slots.
    """
    outputs = [_load(builder, table, (index, entry), kind=I64) for index in range(count)]
    step, item, whole = TILE // count, 4 if kind == FLOAT32 else 2, builder.and_(width, I64(-QUARTER * LANES))
    for start, stop, vectors in ((0, whole, QUARTER), (whole, width, 1)):
        with _loop(builder, start, stop, vectors * LANES) as channel:
            sums = {(index, row): _zeros(builder, vectors) for index in range(count) for row in range(step)}
            own_stride = builder.select(builder.icmp_signed("==", channel, I64(0)), stride, I64(0))
            with _loop(builder, 0, slots, 4) as slot:
                _prefetch(builder, _offset(builder, ahead, (slot, stride)), builder.mul(own_stride, I64(4)))
                first = _offset(builder, values, (slot, pitch), (item, channel))
                for row in range(4):
                    places = (_offset(builder, first, (row, pitch), (part, item * LANES)) for part in range(vectors))
                    loaded = [emit_read(builder, place, kind, None) for place in places]
                    for index in range(count):
                        weight = _load(builder, weights, (4, slot), (4, index * BLOCK + row), kind=F32)
                        for each, value in zip(sums[index, row % step], loaded, strict=True):
                            _add_product(builder, each, value, spread(builder, weight, LANES))
            for index, output in enumerate(outputs):
                for part in range(vectors):
                    pointer = at(builder, _offset(builder, output, (4, channel), (part, _BYTES)), _VECTOR)
                    result = builder.load(pointer, align=4)
                    for row in range(step):
                        result = builder.fadd(result, builder.load(sums[index, row][part]))
                    builder.store(result, pointer, align=4)
