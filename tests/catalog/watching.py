"""A real folder store whose requests are counted, or whose listings are out of date."""

from pathlib import Path

import deltadeck
from deltadeck.store.backends.folder import FolderStore


class Watched(FolderStore):
    def __init__(self, uri, listing=None):
        """With `listing`, the catalog is listed as just those keys."""
        super().__init__(uri)
        self.requests, self._listing = [], listing

    def __getattribute__(self, name):
        if name in ("get", "read", "exists", "put", "create", "entries"):
            self.requests.append(name)
        return super().__getattribute__(name)

    def list(self, folder):
        stale = self._listing is not None and folder == "catalog"
        return set(self._listing) if stale else super().list(folder)


def contents(uri):
    return {path: path.read_bytes() for path in Path(uri).rglob("*") if path.is_file()}


def stored_bytes(uri):
    return sum(path.stat().st_size for path in Path(uri).rglob("*") if path.is_file())


def train(table, steps, keep=False, rows=0, **options):
    """Save each of so many more steps, in which these rows change."""
    with deltadeck.Checkpointer({"table": table}, **options) as ckpt:
        ckpt.restore()
        for _ in range(steps):
            table[rows] += 1
            ckpt.step()
            ckpt.save(keep=keep)
