"""A folder on the node's own disk. Nothing in it is synced, since all that is read is proved."""

import fcntl
import os
from io import FileIO
from pathlib import Path

from deltadeck.store.backends import files
from deltadeck.store.backends.folder import FolderStore
from deltadeck.store.backends.interface import Bytes

RECORD = "deltadeck-copy"
"""The name of the record that says what a folder holds."""


class LocalFolder(FolderStore):
    def __init__(self, path: Path, file_mode: int = 0o600) -> None:
        super().__init__(str(path))
        self.path, self._file_mode = path, file_mode

    def put(self, key: str, data: Bytes) -> None:
        draft = f"{key}.draft"
        with self._errors("write", key):
            try:
                with self.open_for_writing(draft, os.O_TRUNC) as file:
                    files.write_buffered(file, data)
                (self.path / draft).replace(self.path / key)
            finally:
                (self.path / draft).unlink(missing_ok=True)

    def lock(self, name: str, shared: bool = False) -> FileIO:
        """Lock a file until it is closed. Raises BlockingIOError if that would have to wait."""
        file = self.open_for_writing(name)
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError:
            file.close()
            raise
        return file

    def open_for_writing(self, name: str, flags: int = 0) -> FileIO:
        flags |= os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        file = FileIO(os.open(self.path / name, flags, self._file_mode), "r+")
        if os.fstat(file.fileno()).st_uid == os.geteuid():
            os.fchmod(file.fileno(), self._file_mode)  # Whatever the umask is.
        return file
