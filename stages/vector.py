"""Vectors of `LANES` numbers, for use inside kernels.

They are LLVM's portable vectors: it maps one to as many registers as the CPU needs, so the lane
count, and with it the order of every sum, is the same everywhere. A vector holds float32, float64
or int32. `+ - * /`, `abs`, comparisons and `v[lane]` work on it, `& | << >>` on integers and `& |`
on the masks that comparisons give. A scalar operand is converted to the vector's type.

An `index` is an integer or a tuple, and names the first of `LANES` neighbours in memory. Indices
left out are 0, so `load(a, i)` is `a[i:i + LANES]` of a flat array and `a[i, :LANES]` of a table.
Nothing checks bounds, and negative indices do not wrap.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
)

from cepmill.stages.jit import inline

LANES = 16
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
TILE = 2 * LANES if "+avx512f" in _FEATURES else LANES
"""How wide a product's tile can be and stay in the CPU's registers. It must not change a result."""
Vector: TypeAlias = Any
"""For annotations: vectors exist only in compiled code."""

_intrinsic: Callable[[Callable[..., Any]], Any] = intrinsic
_INT = ir.IntType(32)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any):
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType):
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


register_model(VectorType)(_Model)


def _numbers(values: Any) -> Any:
    return ir.Constant(ir.VectorType(_INT, LANES), list(values))


def _spread(context: Any, builder: Any, value: Any, given: Any, vector: VectorType) -> Any:
    """`value` as a vector, if it is a scalar."""
    if isinstance(given, VectorType):
        return value
    blank = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(
        blank, context.cast(builder, value, given, vector.dtype), _INT(0)
    )
    return builder.shuffle_vector(first, blank, _numbers([0] * LANES))


def _common(*operands: Any) -> VectorType | None:
    """The one vector type among operands that are otherwise scalars."""
    others = {each for each in operands if not isinstance(each, types.Number)}
    found = others.pop() if len(others) == 1 else None
    return found if isinstance(found, VectorType) else None


def _call(builder: Any, name: str, vector: Any, result: Any, *args: Any) -> Any:
    """Call the LLVM intrinsic whose name has `{}` for the vector type."""
    element = {"float": "f32", "double": "f64"}.get(str(vector.element), str(vector.element))
    signature = ir.FunctionType(result, [arg.type for arg in args])
    name = name.format(f"v{LANES}{element}")
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _lanewise(function: Any, arity: int, real: Any, whole: Any = None, mask: bool = False) -> None:
    """Define `function` on vectors by what it emits for floats and for integers."""

    def result(*operands: Any) -> VectorType | None:
        vector = _common(*operands)
        if vector is None or not (real if isinstance(vector.dtype, types.Float) else whole):
            return None
        return VectorType(types.boolean) if mask else vector

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector: Any = _common(*signature.args)
        pairs = zip(args, signature.args, strict=True)
        values = [_spread(context, builder, *pair, vector) for pair in pairs]
        return (real if isinstance(vector.dtype, types.Float) else whole)(builder, *values)

    typers = (lambda a: result(a), lambda a, b: result(a, b), lambda a, b, c: result(a, b, c))
    type_callable(function)(lambda _: typers[arity - 1])
    for pattern in range(1, 2**arity):
        kinds = (VectorType if pattern >> place & 1 else types.Number for place in range(arity))
        lower_builtin(function, *kinds)(emit)


def _builtin(name: str) -> Any:
    return lambda builder, *args: _call(builder, name, args[0].type, args[0].type, *args)


def _compare(symbol: str) -> tuple[Any, Any]:
    real = ir.IRBuilder.fcmp_unordered if symbol == "!=" else ir.IRBuilder.fcmp_ordered
    return (
        lambda builder, a, b: real(builder, symbol, a, b),
        lambda builder, a, b: builder.icmp_signed(symbol, a, b),
    )


def _second_if(test: Any) -> Any:
    return lambda builder, a, b: builder.select(test(builder, a, b), b, a)


def fma(a: Vector, b: Vector, c: Vector) -> Vector:
    """a * b + c, rounded once where the CPU can."""


def times(a: Vector, b: Vector) -> Vector:
    """a * b, rounded at once. `*` may be fused with a sum that follows."""


def minimum(a: Vector, b: Vector) -> Vector:
    """The lesser in each lane; `a` where either is NaN."""


def maximum(a: Vector, b: Vector) -> Vector:
    """The greater in each lane; `a` where either is NaN."""


def sqrt(a: Vector) -> Vector:
    """The square root of each lane."""


for _name, _real, _whole in (
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", ""),
    ("and", "", "and_"),
    ("or", "", "or_"),
    ("lshift", "", "shl"),
    ("rshift", "", "ashr"),
):
    _emitters = getattr(ir.IRBuilder, _real, None), getattr(ir.IRBuilder, _whole, None)
    _lanewise(getattr(operator, f"__{_name}__"), 2, *_emitters)
    _lanewise(getattr(operator, f"__i{_name}__"), 2, *_emitters)
for _name, _symbol in {
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}.items():
    _lanewise(getattr(operator, _name), 2, *_compare(_symbol), mask=True)
_lanewise(operator.neg, 1, ir.IRBuilder.fneg)
_lanewise(abs, 1, _builtin("llvm.fabs.{}"))
_lanewise(sqrt, 1, _builtin("llvm.sqrt.{}"))
_lanewise(fma, 3, _builtin("llvm.fmuladd.{}"))
_lanewise(times, 2, lambda builder, a, b: builder.fmul(a, b, flags=["nsz"]))
_lanewise(minimum, 2, *map(_second_if, _compare(">")))
_lanewise(maximum, 2, *map(_second_if, _compare("<")))
type_callable(operator.getitem)(lambda _: lambda v, i: v.dtype if _common(v) else None)
lower_builtin(operator.getitem, VectorType, types.Integer)(
    lambda context, builder, signature, args: builder.extract_element(*args)
)


@_intrinsic
def splat(_: Any, value: Any) -> Any:
    """`splat(value)`: a float32 vector with `value` in every lane."""
    vector = VectorType(types.float32)
    return vector(value), lambda c, builder, s, args: _spread(c, builder, args[0], value, vector)


@_intrinsic
def splat_as(_: Any, value: Any, like: Any) -> Any:
    """`splat_as(value, like)`: the same in the type of `like`: an array, a vector or np.float64."""
    vector = VectorType(like.dtype)
    return vector(value, like), lambda c, b, s, args: _spread(c, b, args[0], value, vector)


@_intrinsic
def convert(_: Any, vector: Any, like: Any) -> Any:
    """`convert(vector, like)`: its values in the type of `like`. Floats are cut towards zero."""
    result = VectorType(like.dtype)
    casts = {("float32", "float64"): "fpext", ("float64", "float32"): "fptrunc"}
    other = "fptosi" if isinstance(like.dtype, types.Integer) else "sitofp"
    name = casts.get((str(vector.dtype), str(like.dtype)), other)  # does nothing between equals
    return result(vector, like), lambda context, builder, signature, args: getattr(builder, name)(
        args[0], context.get_value_type(result)
    )


@_intrinsic
def reinterpret(_: Any, vector: Any, like: Any) -> Any:
    """`reinterpret(vector, like)`: its bits as another type of the same size."""
    result = VectorType(like.dtype)
    return result(vector, like), lambda c, b, s, args: b.bitcast(args[0], c.get_value_type(result))


@_intrinsic
def select(_: Any, mask: Any, a: Any, b: Any) -> Any:
    """`select(mask, a, b)`: `a` where the mask holds, else `b`. Two scalars give float32."""
    vector = _common(a, b) or VectorType(types.float32)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _spread(context, builder, args[1], a, vector)
        return builder.select(args[0], first, _spread(context, builder, args[2], b, vector))

    return vector(mask, a, b), emit


@_intrinsic
def swap(_: Any, vector: Any, distance: Any) -> Any:
    """`swap(vector, distance)`: lane i takes lane i ^ distance, which must be a literal."""
    if not isinstance(distance, types.IntegerLiteral):
        return None
    order = _numbers(lane ^ distance.literal_value for lane in range(LANES))
    return vector(vector, distance), lambda c, b, s, args: b.shuffle_vector(args[0], args[0], order)


@_intrinsic
def bits(_: Any, mask: Any) -> Any:
    """`bits(mask)`: an unsigned integer whose bit i is lane i of the mask."""
    return types.uint64(mask), lambda context, builder, signature, args: builder.zext(
        builder.bitcast(args[0], ir.IntType(LANES)), ir.IntType(64)
    )


def _address(context: Any, builder: Any, kinds: Any, args: Any, skip: Any = None) -> Any:
    """A vector pointer to `array[index]`, the first two arguments, plus `skip` elements."""
    array = context.make_array(kinds[0])(context, builder, args[0])
    if isinstance(kinds[1], types.BaseTuple):
        parts = list(zip(cgutils.unpack_tuple(builder, args[1]), kinds[1], strict=True))
    else:
        parts = [(args[1], kinds[1])]
    index = [context.cast(builder, *part, types.intp) for part in parts]
    index += [cgutils.intp_t(0)] * (kinds[0].ndim - len(index))
    pointer = cgutils.get_item_pointer(context, builder, kinds[0], array, index)
    pointer = pointer if skip is None else builder.gep(pointer, [skip])
    return builder.bitcast(pointer, context.get_value_type(VectorType(kinds[0].dtype)).as_pointer())


def _first(context: Any, builder: Any, count: Any, given: Any) -> Any:
    limit = _spread(context, builder, count, given, VectorType(types.int32))
    return builder.icmp_signed("<", _numbers(range(LANES)), limit)


@_intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """`load(array, index)`: the vector that starts there."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature.args, args), align=4)

    return VectorType(array.dtype)(array, index), emit


@_intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """`store(array, index, vector)`. The types must agree."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature.args, args), align=4)

    return types.void(array, index, VectorType(array.dtype)), emit


@_intrinsic
def load_first(_: Any, array: Any, index: Any, count: Any) -> Any:
    """`load_first(array, index, count)`: reads at most `count` lanes; the others are 0."""
    vector = VectorType(array.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = ir.Constant(context.get_value_type(vector), None)
        pointer = _address(context, builder, signature.args, args)
        operands = pointer, _INT(4), _first(context, builder, args[2], count), zeros
        return _call(builder, "llvm.masked.load.{}.p0", zeros.type, zeros.type, *operands)

    return vector(array, index, count), emit


@_intrinsic
def store_first(_: Any, array: Any, index: Any, vector: Any, count: Any) -> Any:
    """`store_first(array, index, vector, count)`: writes at most `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _address(context, builder, signature.args, args)
        operands = args[2], pointer, _INT(4), _first(context, builder, args[3], count)
        _call(builder, "llvm.masked.store.{}.p0", args[2].type, ir.VoidType(), *operands)

    return types.void(array, index, VectorType(array.dtype), count), emit


@_intrinsic
def transpose(_: Any, source: Any, at: Any, step: Any, target: Any, to: Any, stride: Any) -> Any:
    """`transpose(source, at, step, target, to, stride)`: copies a square of `LANES`, transposed.

    Its rows start at index `at`, `step` elements apart, and land at index `to`, `stride` apart.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def row(side: slice, number: int) -> Any:
            skip = builder.mul(args[side][2], cgutils.intp_t(number))
            return _address(context, builder, signature.args[side], args[side], skip)

        rows = [builder.load(row(slice(3), number), align=4) for number in range(LANES)]
        for bit in (1 << power for power in range(LANES.bit_length() - 1)):
            # Exchange this bit of the row number with the same bit of the lane number.
            low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
            halves = _numbers(low), _numbers(lane + bit for lane in low)
            rows = [
                builder.shuffle_vector(rows[i & ~bit], rows[i | bit], halves[bool(i & bit)])
                for i in range(LANES)
            ]
        for number, values in enumerate(rows):
            builder.store(values, row(slice(3, 6), number), align=4)

    agree = source.dtype == target.dtype
    return (types.void(source, at, types.intp, target, to, types.intp), emit) if agree else None


@_intrinsic
def stack_floats(_: Any, count: Any) -> Any:
    """`stack_floats(count)`: aligned scratch for `numba.carray`. The count must be a literal.

    Nothing else can point to it, so LLVM may keep its vectors in registers.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.FloatType(), count.literal_value)
        room.align = 4 * LANES
        return room

    literal = isinstance(count, types.IntegerLiteral)
    return (types.CPointer(types.float32)(count), emit) if literal else None


@inline
def total(v: Vector) -> Any:
    """The sum of the lanes."""
    v += swap(v, 8)
    v += swap(v, 4)
    v += swap(v, 2)
    return v[0] + v[1]


@inline
def largest(v: Vector) -> Any:
    """The greatest lane."""
    v = maximum(v, swap(v, 8))
    v = maximum(v, swap(v, 4))
    v = maximum(v, swap(v, 2))
    return maximum(v, swap(v, 1))[0]


@inline
def exp(x: Vector) -> Vector:
    """e^x of a float32 vector, within a relative 3e-7. It is 0 below -87.7 and stops at e^88."""
    x = minimum(maximum(x, -88.0), 88.0)
    shifted = fma(x, 1 / math.log(2), 1.5 * 2**23 + 127)  # its low bits are the biased exponent
    n = shifted - (1.5 * 2**23 + 127)
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))  # x - n ln 2, with ln 2 in two parts
    p = fma(
        fma(fma(fma(r, 0.00829029782, 0.0418981319), r, 0.166676377), r, 0.49999148), r, 0.999999706
    )
    return fma(p, r, 1.0) * reinterpret(reinterpret(shifted, np.int32) << 23, np.float32)


@inline
def log(x: Vector) -> Vector:
    """ln x of a float32 vector, within 2e-7 and rounding, for x over 1e-38. NaN stays NaN."""
    bits = reinterpret(x, np.int32)
    n = (bits - 0x3F3504F3) >> 23  # x = 2^n (1 + f), with 1 + f between 1/sqrt 2 and sqrt 2
    f = reinterpret(bits - (n << 23), np.float32) - 1.0
    p = fma(fma(fma(f, -0.100346986, 0.16335823), f, -0.173260415), f, 0.198882579)
    p = fma(fma(fma(p, f, -0.249614597), f, 0.333352619), f, -0.500005845)
    return fma(convert(n, np.float32), math.log(2), fma(p, f * f, fma(x, 0.0, f)))


@inline
def padded(count: int) -> int:
    """`count`, rounded up to whole vectors."""
    return (count + LANES - 1) // LANES * LANES


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> Any:
    """An array that starts on a cache line, where vectors load twice as fast."""
    size = 1
    for length in shape:
        size *= length
    spare = np.empty(size + LANES, dtype)
    start = -np.intp(spare.ctypes.data) % 64 // spare.itemsize
    return spare[start : start + size].reshape(shape)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    """The same, cleared."""
    array = aligned_empty(shape, dtype)
    array.fill(0)
    return array


def aligned_copy(values: Any) -> Any:
    """The same, holding `values` as float32."""
    array = aligned_empty(values.shape, np.float32)
    array[:] = values
    return array


register_jitable(aligned_empty)
register_jitable(aligned_zeros)
