"""A store in a folder, local or on a shared file system."""

import mmap
import os
import secrets
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from io import FileIO
from pathlib import Path

import psutil

from deltadeck.errors import Damaged, StoreError
from deltadeck.store.backends.interface import FOLDERS, Bytes, Missing, Store

_LOCAL = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
"""The file systems on which a mapped file stays readable, whoever deletes it."""


class FolderStore(Store):
    """Objects are files. Each is synced under a temporary name before it gets its own."""

    readers = 4

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._root = Path(uri)

    def prepare(self) -> None:
        with self._errors("write to", ""):
            new = [path for path in (self._root, *self._root.parents) if not path.exists()]
            for folder in FOLDERS:
                (self._root / folder).mkdir(parents=True, exist_ok=True)
            for path in (self._root, *(path.parent for path in new)):
                _sync(path)

    def put(self, key: str, data: Bytes) -> None:
        with self._draft(key, data) as draft:
            draft.replace(self._root / key)

    def create(self, key: str, data: bytes) -> bool:
        with self._draft(key, data) as draft:
            try:
                os.link(draft, self._root / key)
            except FileExistsError:
                with self._open(key) as file:
                    return file.read(len(data) + 1) == data
        return True

    def get(self, key: str, limit: int) -> bytes:
        with self._open(key) as file:
            size = os.fstat(file.fileno()).st_size
            if size > limit:
                raise Damaged(f"{self.uri}/{key} has {size:,} bytes; the limit is {limit:,}")
            return file.readall()

    def read(self, key: str, offset: int, into: Sequence[memoryview]) -> None:
        with self._open(key) as file:
            file.seek(offset)
            for buffer in into:
                while buffer:
                    count = file.readinto(buffer)
                    if not count:
                        raise Damaged(f"{self.uri}/{key} is cut short")
                    buffer = buffer[count:]

    def map(self, key: str) -> memoryview | None:
        # On a network, a lost server or another host's delete would end us with SIGBUS.
        if not self._is_local:
            return None
        with self._open(key) as file:
            if not os.fstat(file.fileno()).st_size:
                return memoryview(b"")
            return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))

    def exists(self, key: str) -> bool:
        with self._errors("read", key), suppress(FileNotFoundError):
            (self._root / key).lstat()
            return True
        return False

    def entries(self, folder: str) -> Iterator[tuple[str, int]]:
        for file in self._files(folder):
            with self._errors("read", folder):
                try:
                    size = file.stat(follow_symlinks=False).st_size
                except FileNotFoundError:
                    continue
            yield f"{folder}/{file.name}", size

    def list(self, folder: str) -> set[str]:
        return {f"{folder}/{file.name}" for file in self._files(folder)}

    def delete(self, keys: Collection[str]) -> None:
        for key in keys:
            with self._errors("delete", key):
                self._path(key).unlink(missing_ok=True)

    @cached_property
    def _is_local(self) -> bool:
        mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(True)}
        folders = (self._root / "objects").parents
        return next((mounts[path] for path in folders if path in mounts), None) in _LOCAL

    def _files(self, folder: str) -> Iterator[os.DirEntry[str]]:
        with self._errors("read", ""):
            self._root.stat()  # A folder that is not there is not an empty store.
            with suppress(FileNotFoundError), os.scandir(self._folder(folder)) as entries:
                yield from (entry for entry in entries if not entry.is_dir())

    def _path(self, key: str) -> Path:
        folder, _, name = key.rpartition("/")
        return self._folder(folder) / name

    def _folder(self, name: str) -> Path:
        """Links are not followed: a store from elsewhere could lead to any file of the user's."""
        path = self._root / name
        if path.is_symlink():
            raise StoreError(f"{path} is a link; a store must hold its own folders")
        return path

    @contextmanager
    def _draft(self, key: str, data: Bytes) -> Iterator[Path]:
        with self._errors("write", key):
            draft = self._path(f"{key}.draft-{secrets.token_hex(8)}")
            try:
                with draft.open("xb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                yield draft
            finally:
                draft.unlink(missing_ok=True)
            _sync(draft.parent)

    @contextmanager
    def _open(self, key: str) -> Iterator[FileIO]:
        with self._errors("read", key):
            try:
                path = self._path(key)
                if not stat.S_ISREG(path.lstat().st_mode):
                    raise Damaged(f"{path} is a link or no plain file; copy the file there")
                file = FileIO(path)
            except FileNotFoundError:
                raise Missing(self.uri, key) from None
            with file:
                yield file

    @contextmanager
    def _errors(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"cannot {verb} {self._root / key}: {error.strerror}") from error


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
