"""Runs each measurement in a new process, on a new store."""

import logging
import multiprocessing
import os
import secrets
import shutil
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.checkpointing.workload import Case
from tests import minio


def _quietly(environment: dict[str, str], function: Callable[..., Any], **arguments: Any) -> Any:
    os.environ.clear()
    os.environ.update(environment)
    warnings.simplefilter("ignore")
    logging.getLogger("torchrec").setLevel(logging.ERROR)
    for name in ("botocore", "deltadeck"):
        logging.getLogger(name).setLevel(logging.WARNING)
    return function(**arguments)


class Runner:
    def __init__(self, folder: Path, s3: dict[str, str]) -> None:
        self._folder, self._s3 = folder, s3
        self._environment = minio.isolated_environment(os.environ) | s3 | {"TMPDIR": str(folder)}
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(
            ["benchmarks.checkpointing.trial", "deltadeck.train.checkpointer"]
        )

    def __call__(self, function: Callable[..., Any], case: Case, **arguments: Any) -> Any:
        name = secrets.token_hex(4)
        local = case.storage == "folder"
        uri = str(self._folder / name) if local else f"s3://{minio.BUCKET}/{name}"
        try:
            with ProcessPoolExecutor(1, self._context) as pool:
                job = pool.submit(
                    _quietly, self._environment, function, case=case, uri=uri, **arguments
                )
                return job.result()
        finally:
            shutil.rmtree(self._folder / name, ignore_errors=True)
            shutil.rmtree(self._folder / "data" / minio.BUCKET / name, ignore_errors=True)
