"""A store in a folder, local or on a shared file system."""

import errno
import mmap
import os
import secrets
import stat
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from io import FileIO
from pathlib import Path

from deltadeck.errors import Damaged, StoreError
from deltadeck.store.backends import files
from deltadeck.store.backends.interface import (
    FOLDERS,
    Bytes,
    CutShort,
    Full,
    Missing,
    Store,
    TooLarge,
)

_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)


class FolderStore(Store):
    """Objects are files. Each is synced under a temporary name before it gets its own."""

    readers = 4

    def __init__(self, uri: str, cached: bool = True) -> None:
        self.uri = uri
        self._root = Path(uri)
        self._fill = files.fill if cached else files.fill_once

    def for_one_pass(self) -> Store:
        return FolderStore(self.uri, cached=False)

    def prepare(self) -> None:
        with self._errors("write to", ""):
            new = [path for path in (self._root, *self._root.parents) if not path.exists()]
            for folder in FOLDERS:
                (self._root / folder).mkdir(parents=True, exist_ok=True)
            for path in (self._root, *(path.parent for path in new)):
                with files.open_folder(path) as descriptor:
                    files.sync_folder(descriptor)

    def put(self, key: str, data: Bytes) -> None:
        with self._draft(key, data) as (folder, draft, name):
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)

    def create(self, key: str, data: bytes) -> bool:
        with self._draft(key, data) as (folder, draft, name):
            try:
                os.link(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            except FileExistsError:
                return self._holds(key, data)
            except OSError as error:
                if error.errno not in _NO_LINKS:
                    raise
                raise StoreError(
                    f"{self.uri} is on a file system without hard links ({error.strerror}), which"
                    " keep two writers apart; use a folder on one that has them, such as ext4, XFS"
                    " or NFS, or name a mounted bucket itself, by s3://, gs:// or az://"
                ) from error
        return True

    def get(self, key: str, limit: int) -> bytes:
        with self._open(key) as file:
            if (size := os.fstat(file.fileno()).st_size) > limit:
                raise TooLarge(self.uri, key, size, limit)
            return file.readall()

    def read(self, key: str, offset: int, into: Sequence[memoryview]) -> None:
        with self._open(key) as file:
            file.seek(offset)
            if not self._fill(file, into):
                raise CutShort(self.uri, key)

    def map(self, key: str) -> memoryview | None:
        if not self._is_local:
            return None
        with self._open(key) as file:
            if not os.fstat(file.fileno()).st_size:
                return memoryview(b"")
            return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))

    def exists(self, key: str) -> bool:
        with (
            self._errors("read", key),
            suppress(FileNotFoundError),
            self._locate(key) as (folder, name),
        ):
            os.lstat(name, dir_fd=folder)
            return True
        return False

    def entries(self, folder: str) -> Iterator[tuple[str, int]]:
        with closing(self._files(folder)) as listing:
            for file in listing:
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
            with (
                self._errors("delete", key),
                suppress(FileNotFoundError),
                self._locate(key) as (folder, name),
            ):
                os.unlink(name, dir_fd=folder)

    @cached_property
    def _is_local(self) -> bool:
        return files.is_local(self._root)

    def _files(self, name: str) -> Generator[os.DirEntry[str]]:
        with self._errors("read", ""):
            self._root.stat()  # A folder that is not there is not an empty store.
            with (
                suppress(FileNotFoundError),
                self._locate(f"{name}/") as (folder, _),
                os.scandir(folder) as entries,
            ):
                yield from (entry for entry in entries if not entry.is_dir())

    def _holds(self, key: str, data: bytes) -> bool:
        with suppress(Missing), self._open(key) as file:
            return file.read(len(data) + 1) == data
        return False

    @contextmanager
    def _locate(self, key: str) -> Iterator[tuple[int, str]]:
        """Yield the open folder of a key, and the key's name in it.

        Opening a folder also makes an NFS client ask the server whether it has changed. Otherwise
        a name that was once missing would stay so for up to a minute.
        """
        folder, _, name = key.rpartition("/")
        # A store from elsewhere could lead, by a link, to any file of the user's.
        if os.path.islink(path := f"{self.uri}/{folder}"):  # noqa: PTH114
            raise StoreError(f"{path} is a link; a store must hold its own folders")
        with files.open_folder(path) as descriptor:
            yield descriptor, name

    @contextmanager
    def _draft(self, key: str, data: Bytes) -> Iterator[tuple[int, str, str]]:
        """Write a durable draft, and yield its open folder, its name and the key's name."""
        with self._errors("write", key), self._locate(key) as (folder, name):
            draft = f"{name}.draft-{secrets.token_hex(8)}"
            try:
                with FileIO(draft, "x", opener=_opener(folder)) as file:
                    files.write_durably(file, data)
                yield folder, draft, name
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)
            files.sync_folder(folder)

    @contextmanager
    def _open(self, key: str) -> Iterator[FileIO]:
        with self._errors("read", key):
            try:
                with self._locate(key) as (folder, name):
                    if not stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode):
                        raise Damaged(
                            f"{self.uri}/{key} is a link or no plain file; copy the file there"
                        )
                    file = FileIO(name, opener=_opener(folder))
                with file:
                    yield file
            except OSError as error:
                # NFS answers ESTALE for a file that another host has deleted.
                if error.errno in (errno.ENOENT, errno.ESTALE):
                    raise Missing(self.uri, key) from None
                raise

    @contextmanager
    def _errors(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = Full if error.errno in (errno.ENOSPC, errno.EDQUOT) else StoreError
            raise kind(f"cannot {verb} {self._root / key}: {error.strerror}") from error


def _opener(folder: int) -> partial[int]:
    return partial(os.open, mode=0o666, dir_fd=folder)
