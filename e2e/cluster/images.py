"""The images that the tests run, each built from a Dockerfile of this repository."""

import sysconfig
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster.tools import CLIENTS, REPOSITORY


@dataclass(frozen=True)
class Image:
    name: str
    dockerfile: Path
    context: Path = REPOSITORY
    needs_torch: bool = False

    @property
    def tag(self) -> str:
        return f"localhost/{self.name}:e2e"


PACKAGES, MOUNTED_PACKAGES = sysconfig.get_path("purelib"), "/host-packages"
"""Without Docker, every container has this environment's packages mounted, outside Python's path.

The examples' image links to torch there: its CUDA build would take minutes to copy to each node.
"""
PAUSE = "localhost/pause:e2e"
PRODUCT = Image("deltadeck", REPOSITORY / "Dockerfile")
EXAMPLES = Image("deltadeck-examples", REPOSITORY / "examples/Dockerfile", needs_torch=True)
MINIO = Image("minio", REPOSITORY / "e2e/cluster/minio.Dockerfile", CLIENTS / "bin")
IMAGES = [PRODUCT, EXAMPLES, MINIO]
