"""The inner loops, as numba intrinsics that emit vector code.

LLVM's own vectoriser picks one lane count for a whole loop, which leaves 16-bit work at a quarter of the register
width. These loops say their widths outright; LLVM still maps them to the machine's instructions.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gradvitals_kernels.formats import FORMATS, Format

_LANES = 16
# One core reads memory about a third faster from four places at once than from one.
_STREAMS = 4
_CACHE_LINE_BYTES = 64
_PREFETCH_BYTES = 2048
_FASTER_WITHOUT_PREFETCH = ("znver4",)  # by a tenth

_F32, _F64, _I32, _I64 = ir.FloatType(), ir.DoubleType(), ir.IntType(32), ir.IntType(64)
_BYTES = ir.IntType(8).as_pointer()
_FUSE = ("contract",)  # any wider fast-math flag lets LLVM assume that there are no NaNs


class _Half(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "half"


def _all(value: Any, like: Any) -> Any:
    return ir.Constant(like, [value] * like.count)


class _Sweep:
    """Emits the running totals of a loop that reads `lanes` elements at a time.

    A careful sweep takes `(scale, shift)`, sums `x * scale - shift` over the finite values, and counts the others.
    """

    def __init__(self, builder: Any, form: Format, lanes: int, native_half: bool, careful: tuple[Any, ...]) -> None:
        self.b, self.form, self.lanes, self.native_half = builder, form, lanes, native_half
        self.ints = ir.VectorType(ir.IntType(form.bits), lanes)
        self.careful = [self._splat(value) for value in careful]
        # Sums of a few 16-bit values are all but exact in float32, which halves the work.
        self.narrow = form.bits == 16 and lanes > 1 and not careful
        doubles = ir.VectorType(_F64, lanes // 2 if self.narrow else lanes)
        self.total, self.squares = (cgutils.alloca_once_value(builder, _all(0, doubles)) for _ in range(2))
        self.peak, self.zeros, self.nans, self.infs = (
            cgutils.alloca_once_value(builder, _all(0, self.ints)) for _ in range(4)
        )

    def read(self, addresses: list[Any]) -> None:
        b = self.b
        loaded = [b.load(b.inttoptr(address, self.ints.as_pointer()), align=1) for address in addresses]
        for bits in loaded:
            self._count(bits)
        values = [self._widen(bits) for bits in loaded]
        if self.narrow:
            self._add(self.total, self._fold(reduce(b.fadd, values)))
            squares = (b.fmul(x, x, flags=_FUSE) for x in values)
            self._add(self.squares, self._fold(reduce(lambda x, y: b.fadd(x, y, flags=_FUSE), squares)))
            return
        for x in map(self._double, values):
            if self.careful:
                scale, shift = self.careful
                zero = _all(0, x.type)
                x = b.select(b.fcmp_ordered("==", b.fsub(x, x), zero), b.fsub(b.fmul(x, scale), shift), zero)
            self._add(self.total, x)
            self._add(self.squares, b.fmul(x, x, flags=_FUSE))

    def results(self) -> list[Any]:
        """Sum, sum of squares, largest magnitude, and counts of zeros, NaN and Inf, as doubles."""
        b = self.b
        sums = [self._reduce(b.load(slot), b.fadd) for slot in (self.total, self.squares)]
        peak = self._double(self._widen(self._reduce(b.load(self.peak), self._larger)))
        wide = ir.VectorType(_I64 if self.form.bits == 64 else _I32, self.lanes)
        counts = [self._reduce(b.zext(b.load(slot), wide), b.add) for slot in (self.zeros, self.nans, self.infs)]
        scalars = [b.extract_element(x, _I32(0)) for x in (*sums, peak, *counts)]
        return scalars[:3] + [b.sitofp(x, _F64) for x in scalars[3:]]

    def _count(self, bits: Any) -> None:
        # Without its sign, a float's bit pattern sorts as its magnitude does, with Inf and then NaN on top.
        b = self.b
        zero, infinity = _all(0, self.ints), _all(self.form.infinity, self.ints)
        magnitude = b.and_(bits, _all(2 ** (self.form.bits - 1) - 1, self.ints))
        self._tally(self.zeros, b.icmp_signed("==", magnitude, zero))
        if self.careful:
            self._tally(self.nans, b.icmp_signed(">", magnitude, infinity))
            self._tally(self.infs, b.icmp_signed("==", magnitude, infinity))
            magnitude = b.select(b.icmp_signed("<", magnitude, infinity), magnitude, zero)
        b.store(self._larger(b.load(self.peak), magnitude), self.peak)

    def _widen(self, bits: Any) -> Any:
        """The values as float32 (float64 stays), in any order."""
        b, lanes = self.b, bits.type.count
        singles, words = ir.VectorType(_F32, lanes), ir.VectorType(_I32, lanes)
        if self.form.bits > 16:
            return b.bitcast(bits, singles if self.form.bits == 32 else ir.VectorType(_F64, lanes))
        if self.form.name == "float16":
            if self.native_half:
                return b.fpext(b.bitcast(bits, ir.VectorType(_Half(), lanes)), singles)
            return self._widen_half_by_hand(b.sext(bits, words), singles)
        if lanes == 1:
            return b.bitcast(b.shl(b.zext(bits, words), _all(16, words)), singles)
        pairs = b.bitcast(bits, ir.VectorType(_I32, lanes // 2))
        low, high = b.shl(pairs, _all(16, pairs.type)), b.and_(pairs, _all(0xFFFF_0000, pairs.type))
        return b.bitcast(b.shuffle_vector(low, high, ir.Constant(words, list(range(lanes)))), singles)

    def _widen_half_by_hand(self, bits: Any, singles: Any) -> Any:
        # Without the instruction LLVM calls a runtime routine that the process may lack, which would crash it.
        b, words = self.b, bits.type
        magnitude = b.and_(bits, _all(0x7FFF, words))
        special = b.icmp_signed(">=", magnitude, _all(self.form.infinity, words))
        exponent = b.select(special, _all(224 << 23, words), _all(112 << 23, words))
        normal = b.add(b.shl(magnitude, _all(13, words)), exponent)
        subnormal = b.bitcast(b.fmul(b.sitofp(magnitude, singles), _all(2.0**-24, singles)), words)
        unsigned = b.select(b.icmp_signed("<", magnitude, _all(0x400, words)), subnormal, normal)
        return b.bitcast(b.or_(unsigned, b.and_(bits, _all(0x8000_0000, words))), singles)

    def _double(self, x: Any) -> Any:
        return self.b.fpext(x, ir.VectorType(_F64, x.type.count))

    def _fold(self, x: Any) -> Any:
        return self._double(self.b.fadd(*self._halves(x)))

    def _halves(self, x: Any) -> list[Any]:
        half = x.type.count // 2
        picks = (ir.Constant(ir.VectorType(_I32, half), list(range(at, at + half))) for at in (0, half))
        return [self.b.shuffle_vector(x, x, pick) for pick in picks]

    def _reduce(self, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
        while x.type.count > 1:
            x = combine(*self._halves(x))
        return x

    def _splat(self, value: Any) -> Any:
        first = self.b.insert_element(_all(0, ir.VectorType(_F64, self.lanes)), value, _I32(0))
        return self.b.shuffle_vector(first, first, _all(0, ir.VectorType(_I32, self.lanes)))

    def _larger(self, x: Any, y: Any) -> Any:
        return self.b.select(self.b.icmp_signed(">", x, y), x, y)

    def _add(self, slot: Any, x: Any) -> None:
        self.b.store(self.b.fadd(self.b.load(slot), x, flags=_FUSE), slot)

    def _tally(self, slot: Any, hits: Any) -> None:
        self.b.store(self.b.sub(self.b.load(slot), self.b.sext(hits, self.ints)), slot)


def _prefetch(b: Any, address: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(b.module, signature, "llvm.prefetch.p0")
    b.call(function, [b.inttoptr(b.add(address, _I64(_PREFETCH_BYTES)), _BYTES), _I32(0), _I32(3), _I32(1)])


def _emit_loops(
    b: Any, form: Format, native_half: bool, prefetch: bool, address: Any, count: Any, careful: Any
) -> list[Any]:
    """Rounds of one cache line or more from each stream, then single vectors, then single elements."""
    item_bytes = form.bits // 8
    vector_bytes = _LANES * item_bytes
    end = b.add(address, b.mul(count, _I64(item_bytes)))
    vectors, singles = (_Sweep(b, form, lanes, native_half, careful) for lanes in (_LANES, 1))
    if not careful:
        stride = max(vector_bytes, _CACHE_LINE_BYTES)
        stream_bytes = b.mul(b.udiv(b.sub(end, address), _I64(stride * _STREAMS)), _I64(stride))
        with cgutils.for_range_slice(b, address, b.add(address, stream_bytes), _I64(stride)) as (at, _):
            heads = [b.add(at, b.mul(stream_bytes, _I64(stream))) for stream in range(_STREAMS)]
            for head in heads if prefetch else ():
                _prefetch(b, head)
            vectors.read([b.add(head, _I64(offset)) for head in heads for offset in range(0, stride, vector_bytes)])
        address = b.add(address, b.mul(stream_bytes, _I64(_STREAMS)))
    tail = b.sub(end, b.urem(b.sub(end, address), _I64(vector_bytes)))
    for sweep, start, stop in ((vectors, address, tail), (singles, tail, end)):
        with cgutils.for_range_slice(b, start, stop, _I64(sweep.lanes * item_bytes)) as (at, _):
            sweep.read([at])
    bulk, rest = vectors.results(), singles.results()
    totals = [b.fadd(x, y) for x, y in zip(bulk, rest, strict=True)]
    # Compared as bits, so that a NaN wins.
    totals[2] = b.select(b.icmp_signed(">", b.bitcast(bulk[2], _I64), b.bitcast(rest[2], _I64)), bulk[2], rest[2])
    return totals


def _emit_sweep(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
    address, count, code, *careful = arguments
    triple, cpu, features = context.codegen().magic_tuple()
    native_half = "+f16c" in features.split(",") or triple.startswith(("aarch64", "arm64"))
    result = cgutils.alloca_once(b, context.get_value_type(signature.return_type), zfill=True)
    for index, form in enumerate(FORMATS):
        with b.if_then(b.icmp_signed("==", code, _I64(index))):
            totals = _emit_loops(
                b, form, native_half, cpu not in _FASTER_WITHOUT_PREFETCH, address, count, tuple(careful)
            )
            b.store(context.make_tuple(b, signature.return_type, totals), result)
    return b.load(result)


_TOTALS = types.UniTuple(types.float64, 6)


def _quick_sweep(typing_context: Any, address: Any, count: Any, code: Any) -> Any:
    """`_Sweep.results` of at most 2**18 elements. Counts no NaN or Inf: they show in the largest magnitude."""
    return _TOTALS(*[types.int64] * 3), _emit_sweep


def _careful_sweep(typing_context: Any, address: Any, count: Any, code: Any, scale: Any, shift: Any) -> Any:
    return _TOTALS(*[types.int64] * 3, types.float64, types.float64), _emit_sweep


def _claim(typing_context: Any, cursor: Any) -> Any:
    """Adds one to `cursor[0]` atomically, and returns what it was."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        return b.atomic_rmw("add", context.make_array(cursor)(context, b, arguments[0]).data, _I64(1), "monotonic")

    return types.int64(cursor), emit


def _copy_bytes(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        cgutils.raw_memcpy(b, b.inttoptr(arguments[0], _BYTES), b.inttoptr(arguments[1], _BYTES), arguments[2], 1)
        return context.get_dummy_value()

    return types.none(*[types.int64] * 3), emit


def _pointer(typing_context: Any, address: Any) -> Any:
    return types.voidptr(types.int64), lambda context, b, signature, arguments: b.inttoptr(arguments[0], _BYTES)


quick_sweep, careful_sweep = intrinsic(_quick_sweep), intrinsic(_careful_sweep)
claim, copy_bytes, pointer = intrinsic(_claim), intrinsic(_copy_bytes), intrinsic(_pointer)
