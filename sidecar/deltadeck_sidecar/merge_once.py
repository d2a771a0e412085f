"""`deltadeck merge` with its defaults, for the sidecar: the command's parser is slow to load."""

import os
import sys

from deltadeck import settings
from deltadeck.errors import DeltaDeckError
from deltadeck.merge import run
from deltadeck.store.backends.uri import open_store

if __name__ == "__main__":
    try:
        run.merge(open_store(os.environ[settings.URI]), run.Options())
    except DeltaDeckError as error:
        sys.exit(f"deltadeck: {error}")
