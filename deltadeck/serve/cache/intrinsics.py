"""The machine operations that the lookup kernels need, beyond those of `fingerprint.intrinsics`."""

import mmap
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from deltadeck.fingerprint.intrinsics import emit_prefetch
from deltadeck.store.format.geometry import BLOCK_BYTES

POOLED_DTYPES = "float32", "float64", "float16", "bfloat16"
AHEAD = 16
"""How many rows ahead of the one being read are prefetched."""

_BYTE, _SHORT, _INT, _WORD = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_FLOAT, _DOUBLE = ir.FloatType(), ir.DoubleType()
_TILE_BYTES = 256, 128, 64, 32
"""How much of a bag's sum is kept in registers in one pass over its rows."""


def _at(builder: Any, address: Any, kind: ir.Type) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _splat(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _INT(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_INT, lanes)(None))


def _matcher(kind: ir.IntType) -> Any:
    @intrinsic
    def matching(_: Any, line: Any, value: Any) -> Any:
        """A bit for each integer of a 64-byte line that equals `value`."""

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
            lanes = 512 // kind.width
            held = builder.load(_at(builder, args[0], ir.VectorType(kind, lanes)), align=4)
            wanted = _splat(builder, builder.trunc(args[1], kind), lanes)
            equal = builder.icmp_signed("==", held, wanted)
            return builder.zext(builder.bitcast(equal, ir.IntType(lanes)), _WORD)

        return types.uint64(types.int64, types.int64), emit

    return matching


matching32, matching64 = _matcher(_INT), _matcher(_WORD)


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), emit


@intrinsic
def acquire32(_: Any, address: Any) -> Any:
    """Load 32 bits, before every later load."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return builder.zext(builder.load_atomic(_at(builder, args[0], _INT), "acquire", 4), _WORD)

    return types.int64(types.int64), emit


@intrinsic
def release32(_: Any, address: Any, value: Any) -> Any:
    """Store 32 bits, after every earlier store."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        value = builder.trunc(args[1], _INT)
        builder.store_atomic(value, _at(builder, args[0], _INT), "release", 4)

    return types.void(types.int64, types.int64), emit


@intrinsic
def swap32(_: Any, address: Any, old: Any, new: Any) -> Any:
    """Replace 32 bits if they hold `old`, before every later store. True if they did."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        old, new = (builder.trunc(word, _INT) for word in args[1:])
        result = builder.cmpxchg(_at(builder, args[0], _INT), old, new, "acquire", "monotonic")
        builder.fence("release")
        return builder.extract_value(result, 1)

    return types.boolean(types.int64, types.int64, types.int64), emit


@intrinsic
def finish_loads(_: Any) -> Any:
    """Every earlier load happens before every later one."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        builder.fence("acquire")

    return types.void(), emit


@intrinsic
def in_memory(_: Any, address: Any, size: Any) -> Any:
    """True if reading a row of a mapped file would not wait for the disk."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_INT, [_WORD, _WORD, _BYTE.as_pointer()])
        mincore = cgutils.get_or_insert_function(builder.module, kind, "mincore")
        pages = cgutils.alloca_once(builder, _BYTE, BLOCK_BYTES // mmap.PAGESIZE + 2)
        start = builder.and_(args[0], _WORD(-mmap.PAGESIZE))
        size = builder.sub(builder.add(*args), start)
        failed = builder.call(mincore, [start, size, pages])
        last = builder.gep(pages, [builder.udiv(builder.sub(size, _WORD(1)), _WORD(mmap.PAGESIZE))])
        both = builder.trunc(builder.and_(builder.load(pages), builder.load(last)), ir.IntType(1))
        return builder.and_(both, builder.icmp_signed("==", failed, _INT(0)))

    return types.boolean(types.int64, types.int64), emit


class _Lanes:
    """Emits the conversions between a vector as it is stored and as it is summed."""

    def __init__(self, builder: ir.IRBuilder, dtype: str, lanes: int) -> None:
        self._builder, self._dtype, self._lanes = builder, dtype, lanes
        self.number = _DOUBLE if dtype == "float64" else _FLOAT
        stored = {"float16": ir.HalfType(), "bfloat16": _SHORT}.get(dtype, self.number)
        self.summed, self.stored = (ir.VectorType(kind, lanes) for kind in (self.number, stored))
        self.size = lanes * {"float32": 4, "float64": 8}.get(dtype, 2)

    def widen(self, value: Any) -> Any:
        builder = self._builder
        if self._dtype == "bfloat16":
            bits = builder.zext(value, ir.VectorType(_INT, self._lanes))
            return builder.bitcast(builder.shl(bits, self._ints(16)), self.summed)
        return builder.fpext(value, self.summed)

    def narrow(self, value: Any) -> Any:
        builder = self._builder
        if self._dtype != "bfloat16":
            return builder.fptrunc(value, self.stored)
        bits = builder.bitcast(value, ir.VectorType(_INT, self._lanes))
        odd = builder.and_(builder.lshr(bits, self._ints(16)), self._ints(1))
        rounded = builder.add(builder.add(bits, odd), self._ints(0x7FFF))
        is_nan = builder.fcmp_unordered("uno", value, value)
        rounded = builder.select(is_nan, self._ints(0x7FC00000), rounded)
        return builder.trunc(builder.lshr(rounded, self._ints(16)), self.stored)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        name = f"llvm.fmuladd.v{self._lanes}f{64 if self.number is _DOUBLE else 32}"
        kind = ir.FunctionType(self.summed, [self.summed] * 3)
        function = cgutils.get_or_insert_function(self._builder.module, kind, name)
        return self._builder.call(function, [a, b, c])

    def _ints(self, value: int) -> Any:
        return ir.VectorType(_INT, self._lanes)([value] * self._lanes)


def _emit_tiles(builder: Any, dtype: str, count: int, offset: Any, args: Any) -> None:
    """Sum tiles of `count` columns from the byte at `offset` on, for as long as they fit."""
    out, sources, weights, size, width, divisor = args
    lanes = _Lanes(builder, dtype, count)
    start, step = builder.load(offset), _WORD(lanes.size)
    stop = builder.sub(width, builder.srem(builder.sub(width, start), step))
    total, one = cgutils.alloca_once(builder, lanes.summed), lanes.number(1)
    weighted = builder.icmp_signed("!=", weights, _WORD(0))
    first = builder.select(
        weighted, _at(builder, weights, lanes.number), cgutils.alloca_once_value(builder, one)
    )
    with cgutils.for_range_slice(builder, start, stop, step) as (column, _):
        builder.store(lanes.summed(None), total)
        with cgutils.for_range(builder, size) as loop:
            here = builder.gep(_at(builder, sources, _WORD), [loop.index])
            coming = builder.add(builder.load(builder.gep(here, [_WORD(AHEAD)])), column)
            for line in range(0, lanes.size, 64):
                emit_prefetch(builder, builder.add(coming, _WORD(line)))
            source = _at(builder, builder.add(builder.load(here), column), lanes.stored)
            row = lanes.widen(builder.load(source, align=1))
            place = builder.select(weighted, loop.index, _WORD(0))
            weight = _splat(builder, builder.load(builder.gep(first, [place])), count)
            builder.store(lanes.multiply_add(weight, row, builder.load(total)), total)
        target = _at(builder, builder.add(out, column), lanes.stored)
        builder.store(result := lanes.narrow(builder.load(total)), target, align=1)
        with builder.if_then(builder.icmp_signed(">", divisor, _WORD(1))):
            # As torch does it: the sum is rounded to the table's type before it is divided.
            by = _splat(builder, builder.sitofp(divisor, lanes.number), count)
            builder.store(lanes.narrow(builder.fdiv(lanes.widen(result), by)), target, align=1)
    builder.store(stop, offset)


@intrinsic
def pool_bag(
    _: Any, kind: Any, out: Any, sources: Any, weights: Any, size: Any, width: Any, divisor: Any
) -> Any:
    """Write the sum of `size` rows, divided by `divisor`. `kind` is a place in `POOLED_DTYPES`.

    `sources` holds the rows' addresses and `AHEAD` more words. `weights` is 0, or holds a float32
    for each row (a float64 for float64 rows).
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        for number, dtype in enumerate(POOLED_DTYPES):
            with builder.if_then(builder.icmp_signed("==", args[0], _WORD(number))):
                offset = cgutils.alloca_once_value(builder, _WORD(0))
                summed_bytes = 8 if dtype == "float64" else 4
                for count in (*(size // summed_bytes for size in _TILE_BYTES), 1):
                    _emit_tiles(builder, dtype, count, offset, args[1:])

    return types.void(*[types.int64] * 7), emit
