"""Opens what `torch.save` wrote, always with the unpickler that runs no code."""

import io
import mmap
import pickle
import re
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch import serialization

from deltadeck.convert import pickles
from deltadeck.convert.foreign import Foreign, map_file, tensor_on
from deltadeck.errors import StateError


class _Region(io.RawIOBase):
    """Some bytes of a map, as a file. DCP lays many archives end to end."""

    def __init__(self, mapping: mmap.mmap, start: int, size: int) -> None:
        self._data, self._position = memoryview(mapping)[start : start + size], 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, len(self._data))[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._data[self._position :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def read(path: Path) -> Foreign:
    mapping = map_file(path)
    value = load(mapping, 0, len(mapping), str(path))
    return Foreign(value, release=lambda: mapping.madvise(mmap.MADV_DONTNEED))


def load(mapping: mmap.mmap, start: int, size: int, what: str) -> Any:
    """Return the value that was saved at `start` of `mapping`. Its tensors stay on the disk."""
    # As `torch.load(weights_only=True, mmap=True)`, which takes only whole files of protocol 2.
    file: Any = io.BufferedReader(_Region(mapping, start, size))
    try:
        if not file.peek(4).startswith(b"PK\x03\x04"):  # Before torch 1.6 it was no archive.
            _check_magic(file)
            return serialization._legacy_load(file, "cpu", pickles, encoding="utf-8")
        mapped = tensor_on(mapping, start, size, torch.uint8) if _is_mappable(file) else None
        with serialization._open_zipfile_reader(file) as archive:
            if archive.has_record("constants.pkl"):
                raise ValueError("it is a TorchScript program; save its state_dict() instead")
            storage = None if mapped is None else mapped.untyped_storage()
            return serialization._load(
                archive, "cpu", pickles, overall_storage=storage, encoding="utf-8"
            )
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise unsafe(what, found[1]) from None
        raise ValueError(f"torch's unpickler for untrusted files refuses it: {error}") from None


def _check_magic(file: IO[bytes]) -> None:
    try:
        first = pickles.load(io.BytesIO(file.read(64)))
    except Exception:  # The start of any other pickle fails in its own way.
        first = None
    if first != serialization.MAGIC_NUMBER:
        raise ValueError("it is a plain pickle, or damaged; save it with torch.save")
    file.seek(0)


def unsafe(what: str, name: str) -> StateError:
    return StateError(
        f"{what} refers to {name}, and loading that could run code; if you trust the file, load"
        " it yourself and save it again as tensors, numbers, strings, lists and dicts"
    )


def _is_mappable(file: IO[bytes]) -> bool:
    """True if an archive's tensors lie in it as they would in memory."""
    try:
        with zipfile.ZipFile(file) as archive:
            return all(
                entry.compress_type == zipfile.ZIP_STORED
                and not (entry.filename.endswith("/byteorder") and archive.read(entry) == b"big")
                for entry in archive.infolist()
            )
    finally:
        file.seek(0)
