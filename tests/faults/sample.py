"""A small store with a past, written once and then copied for each fault."""

import shutil
from contextlib import closing
from dataclasses import replace
from unittest import mock

from deltadeck.merge import run
from deltadeck.store.backends.uri import open_store
from deltadeck.store.format import keys
from tests.faults.crashes import EAGER
from tests.faults.processes import Pod
from tests.faults.workload import History, Life


class Sample:
    """A folder store that is only ever copied, and the history of the run that wrote it."""

    def __init__(self, folder, history):
        self.folder, self.history = folder, history
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        self.objects = {str(path.relative_to(folder)): path.read_bytes() for path in files}

    def copy_to(self, uri):
        store = open_store(uri)
        if uri.startswith("s3://"):
            for key, data in self.objects.items():
                store.put(key, data)
        else:
            shutil.copytree(self.folder, uri)
        return store


def write_sample(folder):
    """Two timelines, a kept save, a merge whose garbage is still there, and commits since."""
    uri, history = str(folder), History()
    with closing(Pod(uri)) as pod, mock.patch.dict("os.environ", pod.environment):
        with Life(uri, history, salt=1) as life:
            life.train(1)
            life.secure(keep=True)
            life.train(5)
        with Life(uri, history, salt=2, step=4) as life:
            life.train(3)
            life.secure()
            run.merge(open_store(uri), replace(EAGER, grace=3600))
            life.train(4)
            life.secure()
    return Sample(folder, history)


def with_unfinished_merge(sample, folder):
    """The same, after a second merge was killed just before it published its ledger."""
    store = sample.copy_to(str(folder))
    run.merge(store, replace(EAGER, collect=False))
    store.delete(store.list(keys.CATALOG) - sample.objects.keys())
    return Sample(folder, sample.history)
