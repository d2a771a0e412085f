"""Installs packages of conda-forge in a folder: `python scripts/fetch.py FOLDER SPEC...`."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def fetch(folder: Path, specs: list[str]) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, folder.resolve(), execute_link_scripts=False, show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1]), sys.argv[2:]))
    # All is installed. Rattler's threads may still call into Python, which aborts its shutdown.
    os._exit(0)
