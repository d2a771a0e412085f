"""The machine operations that the CPU kernels need and Numba does not offer.

Memory is reached by address, so that one call can cover a thousand tensors.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_BYTE, _INT, _WORD, _WIDE = (ir.IntType(bits) for bits in (8, 32, 64, 128))


def _pointer(builder: Any, address: Any, kind: ir.Type) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _loader(kind: ir.Type) -> Any:
    @intrinsic
    def load(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
            value = builder.load(_pointer(builder, args[0], kind), align=1)
            return builder.zext(value, _WORD)

        return types.uint64(types.int64), emit

    return load


def _storer(kind: ir.Type) -> Any:
    @intrinsic
    def store(_: Any, address: Any, value: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
            builder.store(builder.trunc(args[1], kind), _pointer(builder, args[0], kind), align=1)

        return types.void(types.int64, types.uint64), emit

    return store


load8, load32, load64 = _loader(_BYTE), _loader(_INT), _loader(_WORD)
store8, store32, store64 = _storer(_BYTE), _storer(_INT), _storer(_WORD)


@intrinsic
def fold_multiply(_: Any, a: Any, b: Any) -> Any:
    """The exclusive or of the two halves of a 128-bit product."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        product = builder.mul(*(builder.zext(word, _WIDE) for word in args))
        high = builder.lshr(product, _WIDE(64))
        return builder.xor(builder.trunc(product, _WORD), builder.trunc(high, _WORD))

    return types.uint64(types.uint64, types.uint64), emit


@intrinsic
def fetch_add(_: Any, address: Any, amount: Any) -> Any:
    """Add to a word atomically, and return what it held."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", _pointer(builder, args[0], _WORD), args[1], "monotonic")

    return types.int64(types.int64, types.uint64), emit


@intrinsic
def copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        into, out_of = (_pointer(builder, address, _BYTE) for address in args[:2])
        cgutils.raw_memcpy(builder, into, out_of, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [_pointer(builder, address, _BYTE), _INT(0), _INT(3), _INT(1)])


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to load a cache line. An address outside any mapping is harmless."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        emit_prefetch(builder, args[0])

    return types.void(types.int64), emit


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.uint64), emit


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), emit


@intrinsic
def nonzero_bytes(_: Any, address: Any) -> Any:
    """A word with a bit set for each of the next 64 bytes that is not zero."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(_BYTE, 64)
        flags = builder.load(_pointer(builder, args[0], kind), align=1)
        return builder.bitcast(builder.icmp_unsigned("!=", flags, kind(None)), _WORD)

    return types.uint64(types.int64), emit


def emit_stream(builder: ir.IRBuilder, address: ir.Value, value: ir.Value, align: int) -> None:
    store = builder.store(value, _pointer(builder, address, value.type), align=align)
    store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))


@intrinsic
def stream64(_: Any, address: Any, word: Any) -> Any:
    """Store an aligned word past the cache. Follow with `fence`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        emit_stream(builder, args[0], args[1], 8)

    return types.void(types.int64, types.uint64), emit


@intrinsic
def stream(_: Any, target: Any, source: Any) -> Any:
    """Copy 64 bytes to an aligned target, past the cache. Follow with `fence`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        line = builder.load(_pointer(builder, args[1], ir.VectorType(_WORD, 8)), align=1)
        emit_stream(builder, args[0], line, 64)

    return types.void(types.int64, types.int64), emit


@intrinsic
def fence(_: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic(prefer_literal=True)
def scratch(_: Any, size: Any) -> Any:
    """The address of a constant number of bytes on the stack."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, _BYTE, size.literal_value), _WORD)

    return types.int64(size), emit
