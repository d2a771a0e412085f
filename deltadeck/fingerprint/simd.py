"""The row hash on vectors, for whole groups of pairs.

One multiply at a time hashes more slowly than a server's memory delivers. No processor has a vector
multiply with a 128-bit product, so that is put together from 32-bit halves.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from deltadeck.fingerprint import hash as h
from deltadeck.fingerprint.intrinsics import emit_prefetch, emit_stream

_PAIRS = 8
GROUP_BYTES = _PAIRS * h.PAIR_BYTES
_INT, _WORD = ir.IntType(32), ir.IntType(64)
_WORDS = ir.VectorType(_WORD, _PAIRS)


def _lanes(numbers: Any) -> ir.Constant:
    return ir.Constant(ir.VectorType(_INT, _PAIRS), list(numbers))


def _all(number: int) -> ir.Constant:
    return _WORDS([number & h.MASK] * _PAIRS)


def _fold_multiply(build: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    def low(words: ir.Value) -> ir.Value:
        return build.and_(words, _all(0xFFFFFFFF))

    def high(words: ir.Value) -> ir.Value:
        return build.lshr(words, _all(32))

    least = build.mul(low(a), low(b))
    first = build.add(build.mul(high(a), low(b)), high(least))
    second = build.add(build.mul(low(a), high(b)), low(first))
    upper = build.add(build.add(build.mul(high(a), high(b)), high(first)), high(second))
    return build.xor(upper, build.or_(build.shl(second, _all(32)), low(least)))


def _first_keys(build: ir.IRBuilder, column: ir.Value, seed: int, step: int) -> ir.Value:
    offset = build.insert_element(_all(0), build.mul(column, _WORD(step)), _INT(0))
    keys = _WORDS([(seed + pair * h.PAIR_BYTES * step) & h.MASK for pair in range(_PAIRS)])
    return build.add(keys, build.shuffle_vector(offset, offset, _lanes([0] * _PAIRS)))


def _emit_sum(build: ir.IRBuilder, target: ir.Value | None, *row: ir.Value) -> ir.Value:
    address, column, groups, ahead = row
    sides = (h.A_SEED, h.A_STEP), (h.B_SEED, h.B_STEP)
    keys = [cgutils.alloca_once_value(build, _first_keys(build, column, *s)) for s in sides]
    total = cgutils.alloca_once_value(build, _all(0))
    with cgutils.for_range(build, groups) as loop:
        halves, words = [], []
        for half in range(0, GROUP_BYTES, 64):
            done = build.add(build.mul(loop.index, _WORD(GROUP_BYTES)), _WORD(half))
            emit_prefetch(build, build.add(ahead, done))
            pointer = build.inttoptr(build.add(address, done), _WORDS.as_pointer())
            halves.append(build.load(pointer, align=1))
            if target is not None:
                emit_stream(build, build.add(target, done), halves[-1], 64)
        for side, (_seed, step) in enumerate(sides):
            key = build.load(keys[side])
            build.store(build.add(key, _all(GROUP_BYTES * step)), keys[side])
            own = build.shuffle_vector(*halves, _lanes(range(side, 2 * _PAIRS, 2)))
            words.append(build.xor(own, key))
        build.store(build.add(build.load(total), _fold_multiply(build, *words)), total)
    kind, name = ir.FunctionType(_WORD, [_WORDS]), f"llvm.vector.reduce.add.v{_PAIRS}i64"
    add_up = cgutils.get_or_insert_function(build.module, kind, name)
    return build.call(add_up, [build.load(total)])


@intrinsic
def sum_of_groups(_: Any, address: Any, column: Any, groups: Any, ahead: Any) -> Any:
    """What the first `groups` of a row add to its fingerprint. Prefetches as much from `ahead`."""
    return types.uint64(*[types.int64] * 4), lambda _, build, __, args: _emit_sum(
        build, None, *args
    )


@intrinsic
def stream_groups(_: Any, target: Any, address: Any, column: Any, groups: Any, ahead: Any) -> Any:
    """As `sum_of_groups`, and copies them past the cache to a target that starts a cache line."""
    return types.uint64(*[types.int64] * 5), lambda _, build, __, args: _emit_sum(build, *args)
