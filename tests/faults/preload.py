"""What the fork server imports once, so that a trainer, sidecar or merge starts in milliseconds."""

import importlib
import os
from unittest import mock

from deltadeck.store.backends.uri import open_store
from tests.minio import KEYS

for name in (
    "pytest",
    "torchdata.stateful_dataloader",
    "deltadeck.merge.run",
    "deltadeck.store.backends.s3",
    "deltadeck.train.checkpointer",
    "deltadeck.train.restore.load",
    "deltadeck_sidecar.__main__",
    "deltadeck_sidecar.endpoint",
    "tests.faults.workload",
):
    importlib.import_module(name)

# Making a client sends nothing, and reads the description of S3 that later ones share.
with mock.patch.dict(os.environ, {**KEYS, "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}):
    open_store("s3://unused")
