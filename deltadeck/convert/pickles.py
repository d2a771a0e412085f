"""Lets torch's `weights_only` unpickler, which knows only protocol 2, read the other protocols.

A pickle is rewritten, instruction by instruction, and is not run. What may be loaded is still for
torch's unpickler alone to decide. torch takes this module in place of `pickle`.
"""

import io
import pickle
import pickletools
import struct
from typing import IO, Any

from torch import _weights_only_unpickler

_PROTOCOL_2 = pickle.PROTO + b"\x02"
_GETS, _PUTS = ("GET", "BINGET", "LONG_BINGET"), ("PUT", "BINPUT", "LONG_BINPUT")
_CALL = pickle.TUPLE1 + pickle.REDUCE


class Unpickler(_weights_only_unpickler.Unpickler):
    def __init__(self, file: IO[bytes], *, encoding: str = "bytes") -> None:
        start = file.read(2)
        file.seek(-len(start), io.SEEK_CUR)
        source = file if start == _PROTOCOL_2 else io.BytesIO(_Rewriter().rewrite(file))
        super().__init__(source, encoding=encoding)


def load(file: IO[bytes], *, encoding: str = "ASCII") -> Any:
    return Unpickler(file, encoding=encoding).load()  # type: ignore[no-untyped-call]


class _Piece(bytearray):
    """The instructions that stand for one of the source's, with the memo entries that it gets."""

    text: str | None = None
    """The string that it pushes, if it does."""


class _Rewriter:
    def __init__(self) -> None:
        self._prelude = bytearray(_PROTOCOL_2)
        self._pieces: list[_Piece] = []
        self._marks: list[int] = []
        self._memo: dict[int, str | None] = {}

    def rewrite(self, file: IO[bytes]) -> bytes:
        for instruction, argument, _ in pickletools.genops(file):
            self._take(instruction, argument)
        return b"".join((self._prelude, *self._pieces))

    def _take(self, instruction: pickletools.OpcodeInfo, argument: Any) -> None:
        name = instruction.name
        mark = self._marks.pop() if pickletools.markobject in instruction.stack_before else 0
        if name == "MARK":
            self._marks.append(len(self._pieces))
        if name in ("PROTO", "FRAME"):
            return
        if name == "MEMOIZE" or name in _PUTS:
            index = len(self._memo) if name == "MEMOIZE" else argument
            self._memo[index] = self._pieces[-1].text
            self._pieces[-1] += pickle.LONG_BINPUT + struct.pack("<I", index)
        elif name in _GETS:
            self._add(pickle.LONG_BINGET + struct.pack("<I", argument), self._memo.get(argument))
        elif name == "GLOBAL":
            self._add(_global(*argument.split(" ", 1)))
        elif name == "STACK_GLOBAL":
            self._stack_global()
        elif name == "EMPTY_SET":
            self._add(_global("builtins", "set") + pickle.EMPTY_LIST)
            self._add(_CALL)
        elif name == "ADDITEMS":
            # Protocol 2 makes a set from a list. So the call that makes it moves behind the items.
            call, self._pieces[mark - 1] = self._pieces[mark - 1], _Piece()
            self._add(pickle.APPENDS)
            self._pieces.append(call)
        elif name == "FROZENSET":
            self._add(_global("builtins", "frozenset"))  # To be refused by name.
        elif name == "PERSID":
            raise ValueError("torch cannot load what it saved with pickle_protocol=0")
        elif instruction.arg is None:
            self._add(instruction.code.encode("latin1"))
        elif name.startswith(("EXT", "INST")):
            raise pickle.UnpicklingError(f"Unsupported operand {name}")
        else:
            self._add(_literal(argument), argument if isinstance(argument, str) else None)

    def _stack_global(self) -> None:
        name, module = self._pieces.pop(), self._pieces.pop()
        if module.text is None or name.text is None:
            raise pickle.UnpicklingError("it computes the name of a class")
        # Later instructions may take these strings from the memo. There is no instruction that
        # drops a value, so they go to the bottom of the stack, where nothing looks.
        for piece in (module, name):
            if not piece.startswith(pickle.LONG_BINGET):
                self._prelude += piece
        self._add(_global(module.text, name.text))

    def _add(self, code: bytes, text: str | None = None) -> None:
        self._pieces.append(_Piece(code))
        self._pieces[-1].text = text


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _literal(value: Any) -> bytes:
    """Return the instructions that push a number, a string or bytes."""
    if isinstance(value, str):
        data = value.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + struct.pack("<I", len(data)) + data
    if isinstance(value, bytearray):
        return _global("builtins", "bytearray") + _literal(bytes(value)) + _CALL
    if isinstance(value, bytes):
        arguments = _literal(value.decode("latin1")) + _literal("latin1") + pickle.TUPLE2
        return _global("_codecs", "encode") + arguments + pickle.REDUCE
    return pickle.dumps(value, 2)[len(_PROTOCOL_2) : -len(pickle.STOP)]
