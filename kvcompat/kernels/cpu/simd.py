"""Vectors of float32 and raw memory for Numba, whose own vectoriser cannot keep a tile of sums in registers.

A vector may be any power of two long: LLVM spreads it over the machine's registers. Addresses are integers, in bytes.
The arguments that give a vector's size must be constants.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators
# mypy: disable-error-code="import-untyped, import-not-found, attr-defined, misc"

import inspect
import math
import operator
import platform

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
SUPPORTED = {"+avx2", "+fma", "+f16c"} <= set(_FEATURES) or platform.machine() in ("arm64", "aarch64")
"""Without these instructions the kernel would be slow, and LLVM could not convert float16."""
LANES = 16 if "+avx512bw" in _FEATURES else 8
"""How many numbers are loaded and converted at a time."""
FLOAT32, BFLOAT16, FLOAT16 = range(3)

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


class Vector(types.Type):
    def __init__(self, size):
        self.size = size
        super().__init__(f"Vector({size})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, vector):
        super().__init__(manager, vector, ir.VectorType(F32, vector.size))


class _Half(ir.Type):
    def _to_string(self):
        return "half"


def instruction(returns):
    """Make `emit(builder, *operands)` callable from compiled code. `returns` is its type, or a function for that.

    Integers reach `emit` as int64 and floats as float32. A parameter in capitals reaches it as a Python constant.
    """

    def decorate(emit):
        names = list(inspect.signature(emit).parameters)[1:]

        def typer(_, *args):
            constants = {name: arg for name, arg in zip(names, args, strict=True) if name.isupper()}
            if not all(isinstance(arg, types.IntegerLiteral) for arg in constants.values()):
                return None
            wanted = [arg if name in constants else _widened(arg) for name, arg in zip(names, args, strict=True)]

            def known(operands):
                pairs = zip(names, operands, strict=True)
                return [constants[name].literal_value if name in constants else each for name, each in pairs]

            def generate(context, builder, signature, operands):
                result = emit(builder, *known(operands))
                return context.get_dummy_value() if result is None else result

            return (returns if isinstance(returns, types.Type) else returns(*known(wanted)))(*wanted), generate

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        typer.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in ("_", *names)])
        typer.__name__ = typer.__qualname__ = emit.__name__
        return intrinsic(prefer_literal=True)(typer)

    return decorate


def _widened(kind):
    return types.int64 if isinstance(kind, types.Integer) else types.float32 if isinstance(kind, types.Float) else kind


def _like_first(first, *_):
    return first


def at(builder, address, kind):
    return builder.inttoptr(address, kind.as_pointer())


def call(builder, name, returns, *operands):
    signature = ir.FunctionType(returns, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _constant(element, numbers):
    numbers = list(numbers)
    return ir.Constant(ir.VectorType(element, len(numbers)), numbers)


def pick(builder, vector, indices, second=None):
    return builder.shuffle_vector(vector, vector if second is None else second, _constant(I32, indices))


def spread(builder, number, size):
    """A number in every lane. A vector stays as it is."""
    if isinstance(number.type, ir.VectorType):
        return number
    one = builder.insert_element(ir.Constant(ir.VectorType(number.type, 1), None), number, I32(0))
    return pick(builder, one, [0] * size)


def _below(builder, count, size):
    return builder.icmp_signed("<", _constant(I32, range(size)), spread(builder, builder.trunc(count, I32), size))


def emit_fma(builder, first, second, third):
    return call(builder, f"llvm.fmuladd.v{first.type.count}f32", first.type, first, second, third)


def _reduce(builder, vector, combine):
    while (count := vector.type.count) > 1:
        vector = combine(pick(builder, vector, range(count // 2)), pick(builder, vector, range(count // 2, count)))
    return builder.extract_element(vector, I32(0))


# Scalars in memory


def _scalar(numba_type, kind):
    def get(builder, address, index):
        return builder.load(builder.gep(at(builder, address, kind), [index]))

    def put(builder, address, index, number):
        builder.store(number, builder.gep(at(builder, address, kind), [index]))

    return instruction(numba_type)(get), instruction(types.void)(put)


get_int, put_int = _scalar(types.int64, I64)
get_float, put_float = _scalar(types.float32, F32)
get_int32, get_byte = _scalar(types.int32, I32)[0], _scalar(types.uint8, I8)[0]


def record_reader(record):
    """A function from an address to the record of this Numba type that lies there."""
    return instruction(record)(lambda builder, address: at(builder, address, ir.ArrayType(I8, record.size)))


@instruction(types.int64)
def count_up(builder, address):
    """Add one to an int64 atomically, and return what it was."""
    return builder.atomic_rmw("add", at(builder, address, I64), I64(1), "monotonic")


@instruction(types.void)
def run_team(builder, parallel, function, argument, threads):
    """Run `function(argument)` on this thread, or on several with the `GOMP_parallel` at `parallel`."""
    with builder.if_else(builder.icmp_signed(">", threads, I64(1))) as (several, alone):
        with several:
            signature = ir.FunctionType(ir.VoidType(), [I64, I64, I32, I32])
            builder.call(at(builder, parallel, signature), [function, argument, builder.trunc(threads, I32), I32(0)])
        with alone:
            builder.call(at(builder, function, ir.FunctionType(ir.VoidType(), [I64])), [argument])


# Vectors in memory


def _load_some(builder, address, element, count):
    """`LANES` integers, with zeros from the `count`th on, whose memory is not touched."""
    kind = ir.VectorType(element, LANES)
    pointer, name = at(builder, address, kind), f"llvm.masked.load.v{LANES}i{element.width}.p0"
    if count is None:
        return builder.load(pointer, align=1)
    return call(builder, name, kind, pointer, I32(1), _below(builder, count, LANES), ir.Constant(kind, None))


def emit_read(builder, address, kind, count):
    floats, words = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
    bits = _load_some(builder, address, I32 if kind == FLOAT32 else I16, count)
    if kind == FLOAT16:
        return builder.fpext(builder.bitcast(bits, ir.VectorType(_Half(), LANES)), floats)
    if kind == BFLOAT16:
        bits = builder.shl(builder.zext(bits, words), _constant(I32, [16] * LANES))
    return builder.bitcast(bits, floats)


@instruction(Vector(LANES))
def read(builder, address, KIND):
    """`LANES` numbers of a dtype."""
    return emit_read(builder, address, KIND, None)


@instruction(Vector(LANES))
def read_some(builder, address, KIND, count):
    """The same, with zeros from the `count`th on."""
    return emit_read(builder, address, KIND, count)


def _bits(builder, address, mask, count):
    words = builder.zext(_load_some(builder, address, I8, count), ir.VectorType(I32, LANES))
    kept = builder.and_(words, spread(builder, builder.trunc(mask, I32), LANES))
    return builder.sitofp(kept, ir.VectorType(F32, LANES))


@instruction(Vector(LANES))
def read_bits(builder, address, mask):
    """`byte & mask`, for `LANES` bytes."""
    return _bits(builder, address, mask, None)


@instruction(Vector(LANES))
def read_some_bits(builder, address, mask, count):
    return _bits(builder, address, mask, count)


@instruction(types.void)
def write_some(builder, address, KIND, count, vector):
    """Round the first `count` of `LANES` numbers to a dtype, and store them."""
    shorts, bits = ir.VectorType(I16, LANES), builder.bitcast(vector, ir.VectorType(I32, LANES))
    if KIND == FLOAT16:
        bits = builder.bitcast(builder.fptrunc(vector, ir.VectorType(_Half(), LANES)), shorts)
    elif KIND == BFLOAT16:
        one, sixteen, half, nan = (_constant(I32, [each] * LANES) for each in (1, 16, 0x7FFF, 0x7FC00000))
        rounded = builder.add(builder.add(bits, half), builder.and_(builder.lshr(bits, sixteen), one))
        rounded = builder.select(builder.fcmp_ordered("ord", vector, vector), rounded, nan)
        bits = builder.trunc(builder.lshr(rounded, sixteen), shorts)
    name, pointer = f"llvm.masked.store.v{LANES}i{bits.type.element.width}.p0", at(builder, address, bits.type)
    call(builder, name, ir.VoidType(), bits, pointer, I32(1), _below(builder, count, LANES))


@instruction(lambda address, size: Vector(size))
def load(builder, address, SIZE):
    return builder.load(at(builder, address, ir.VectorType(F32, SIZE)), align=4)


@instruction(types.void)
def store(builder, address, vector):
    builder.store(vector, at(builder, address, vector.type), align=4)


# Arithmetic


@instruction(lambda number, size: Vector(size))
def full(builder, number, SIZE):
    return spread(builder, number, SIZE)


@instruction(_like_first)
def fma(builder, first, second, third):
    """`first * second + third`. The last two may be numbers."""
    return emit_fma(builder, first, *(spread(builder, each, first.type.count) for each in (second, third)))


def _define(symbol, name):
    @instruction(_like_first)
    def apply(builder, first, second):
        return getattr(builder, name)(first, spread(builder, second, first.type.count))

    @overload(symbol, inline="always")
    def _(first, second):
        return (lambda first, second: apply(first, second)) if isinstance(first, Vector) else None


for _symbol, _name in {operator.add: "fadd", operator.mul: "fmul", operator.truediv: "fdiv"}.items():
    _define(_symbol, _name)


@instruction(types.float32)
def total(builder, vector):
    return _reduce(builder, vector, builder.fadd)


@instruction(types.float32)
def largest(builder, vector):
    def larger(first, second):
        return builder.select(builder.fcmp_ordered(">", first, second), first, second)

    return _reduce(builder, vector, larger)


@instruction(types.boolean)
def exceeds(builder, vector, number):
    size = vector.type.count
    above = builder.bitcast(builder.fcmp_ordered(">", vector, spread(builder, number, size)), ir.IntType(size))
    return builder.icmp_unsigned("!=", above, above.type(0))


@instruction(_like_first)
def clamp(builder, vector, limit):
    """Within `limit` of zero. NaN stays."""
    high = spread(builder, limit, vector.type.count)
    low = builder.fsub(ir.Constant(vector.type, None), high)
    vector = builder.select(builder.fcmp_ordered(">", vector, high), high, vector)
    return builder.select(builder.fcmp_ordered("<", vector, low), low, vector)


@instruction(_like_first)
def hide_outside(builder, vector, start, stop):
    """Minus infinity, except in the lanes from `start` to `stop`."""
    size = vector.type.count
    inside = builder.and_(_below(builder, stop, size), builder.not_(_below(builder, start, size)))
    return builder.select(inside, vector, _constant(F32, [-math.inf] * size))


@instruction(_like_first)
def exp2(builder, vector):
    """Two to the power of numbers below 127. It is zero below -80, so that no slow denormal follows from it."""
    size = vector.type.count

    def every(number):
        return _constant(F32, [number] * size)

    rounder = every(1.5 * 2**23 + 127)  # adding it leaves the nearest integer's biased exponent in the low bits
    shifted = builder.fadd(vector, rounder)
    fraction = builder.fsub(vector, builder.fsub(shifted, rounder))
    series = [every(math.log(2) ** power / math.factorial(power)) for power in range(7)]
    result = series.pop()
    while series:
        result = emit_fma(builder, result, fraction, series.pop())
    whole = builder.shl(builder.bitcast(shifted, ir.VectorType(I32, size)), _constant(I32, [23] * size))
    result = builder.fmul(result, builder.bitcast(whole, vector.type))
    return builder.select(builder.fcmp_ordered("<", vector, every(-80)), every(0), result)
