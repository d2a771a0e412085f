"""`python -m benchmarks.stores [transfers] [convert] [requests]`; by default all three."""

import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from tests import minio

environment = minio.isolated_environment(os.environ)
os.environ.clear()
os.environ.update(environment)

for part in sys.argv[1:] or ("transfers", "convert", "requests"):
    with tempfile.TemporaryDirectory(prefix="deltadeck-bench-") as folder:
        import_module(f"benchmarks.stores.{part}").main(Path(folder))
