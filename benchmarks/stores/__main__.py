"""`python -m benchmarks.stores [transfers] [convert] [requests]`; by default the first two.

Those two rewrite their section of the docs. `requests` prints its table.
"""

import io
import os
import re
import sys
import tempfile
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

from tests import minio

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {"transfers": DOCS / "stores.md", "convert": DOCS / "convert.md"}


def rewrite_section(page, section):
    """Replace the section that has the same heading, or else add this one at the end."""
    heading, text = section.partition("\n")[0], page.read_text()
    old = re.search(rf"^{re.escape(heading)}\n.*?(?=\n## |\Z)", text, re.M | re.S)
    page.write_text(text.replace(old[0], section) if old else f"{text}\n{section}")


def main():
    environment = minio.isolated_environment(os.environ)
    os.environ.clear()
    os.environ.update(environment)
    for part in sys.argv[1:] or PAGES:
        with (
            tempfile.TemporaryDirectory(prefix="deltadeck-bench-") as folder,
            redirect_stdout(io.StringIO()) as printed,
        ):
            import_module(f"benchmarks.stores.{part}").main(Path(folder))
        print(printed.getvalue())
        if part in PAGES:
            rewrite_section(PAGES[part], printed.getvalue())


if __name__ == "__main__":
    main()
