"""Builds the Dockerfiles with no registry: on base images made here, from wheels fetched first."""

import hashlib
import json
import resource
import shlex
import shutil
import sys
import sysconfig
import tomllib
from importlib.metadata import distributions
from pathlib import Path

from e2e.cluster import tools
from e2e.cluster.box import Box
from e2e.cluster.commands import Word, run
from e2e.cluster.images import MOUNTED_PACKAGES, PACKAGES, PAUSE, Image

_PYTHON = sysconfig.get_python_version()
_SYSTEM_PACKAGES = ["libc6", "libgcc-s1", "libstdc++6", "netbase", "busybox-static"]
_WHEELS = tools.ROOT / "wheels"
# Large packages of the virtual environment that no trainer imports, and our own editable install.
_LEFT_OUT = ["*deltadeck*", "triton", "kubernetes*", "mypy", "matplotlib*", "fontTools"]
_LEFT_OUT += ["pip", "pip-*"]
_LINKED = ["torch", "nvidia"]
# Buildah's defaults raise these, which takes a capability that root may lack.
_OWN_LIMITS = [
    "--ulimit={}={}:{}".format(name, *resource.getrlimit(limit))
    for name, limit in [("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)]
]


def _fetch_wheels() -> None:
    """Everything that the Dockerfiles install, from wherever this machine's pip gets it."""
    settings = tomllib.loads((tools.REPOSITORY / "pyproject.toml").read_text())
    project = settings["project"]
    wanted = [*settings["build-system"]["requires"], *project["dependencies"]]
    for extra in ("operator", "serve"):
        wanted += project["optional-dependencies"][extra]
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--wheel-dir", _WHEELS]
    tools.once(_WHEELS, [_PYTHON, wanted], lambda: run(*pip, *wanted))


def _tag(name: str, recipe: object) -> str:
    return f"localhost/{name}:{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"


class Buildah:
    """Layers are cached in `.tools/`. Archives of the finished images go to `output`."""

    def __init__(self, box: Box, output: Path) -> None:
        _fetch_wheels()
        self._box, self._output = box, output
        self._python = _tag("python", [_PYTHON, _SYSTEM_PACKAGES])
        installed = sorted(f"{package.name} {package.version}" for package in distributions())
        self._torch = _tag("torch", [self._python, installed, _LEFT_OUT, _LINKED])
        policy = {"default": [{"type": "insecureAcceptAnything"}]}
        self._policy = f"--signature-policy={box.write('policy.json', json.dumps(policy))}"

    def _run(self, *arguments: Word) -> str:
        storage = [f"--root={tools.ROOT}/layers", "--runroot=/run/layers"]
        helpers = f"CONTAINERS_HELPER_BINARY_DIR={tools.BUILDER}/lib/podman"
        buildah = ["env", f"TMPDIR={self._box.folder}", helpers, tools.BUILDER / "bin/buildah"]
        return self._box.run(*buildah, *storage, "--storage-driver=overlay", *arguments).strip()

    def _exists(self, tag: str) -> bool:
        return tag in self._run("images", "--format={{.Name}}:{{.Tag}}").split()

    def _make(self, tag: str, base: str, setting: str, *copy: Word) -> None:
        """Makes an image by a command, whose last argument will be the image's root folder."""
        container = self._run("from", self._policy, base)
        self._box.run(*copy, self._run("mount", container))
        self._run("config", setting, container)
        self._run("commit", self._policy, "--rm", "--quiet", container, tag)

    def make_pause(self) -> Path:
        if not self._exists(PAUSE):
            init = tools.DEBIAN / "usr/bin/catatonit"
            self._make(PAUSE, "scratch", '--entrypoint=["/catatonit", "-P"]', "cp", init)
        return self._export(PAUSE, "pause")

    def make_python(self) -> None:
        """A stand-in for `python:slim`: Debian's C library, BusyBox, and conda-forge's Python."""
        if self._exists(self._python):
            return
        root = self._box.folder / "python"
        tools.unpack_debian(root, *_SYSTEM_PACKAGES)
        relocated = ["--relocate-prefix=/usr/local", "--always-copy"]
        tools.conda(root / "usr/local", f"python={_PYTHON}", "pip", *relocated)
        for unused in ("include", "share", "conda-meta"):
            shutil.rmtree(root / "usr/local" / unused)
        run("chroot", root, "/bin/busybox", "--install", "-s", "/bin")
        run("install", "--directory", "--mode=1777", root / "tmp")
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        (root / "etc/group").write_text("root:x:0:\n")
        path = "--env=PATH=/usr/local/bin:/usr/bin:/bin"
        self._make(self._python, "scratch", path, "cp", "-aT", root)

    def _make_torch(self) -> None:
        """Python with this environment's packages: copying them is far quicker than pip."""
        excluded = [f"--exclude=./{pattern}" for pattern in _LEFT_OUT + _LINKED]
        pack = ["tar", "-c", "-C", PACKAGES, "--anchored", "--no-wildcards-match-slash", *excluded]
        link = ["ln", "-s", *(f"{MOUNTED_PACKAGES}/{name}" for name in _LINKED)]
        script = f'cd "$0"/usr/local/lib/python{_PYTHON}/site-packages'
        script += f" && {shlex.join(pack)} . | tar -x && {shlex.join(link)} ."
        copy = ["bash", "-o", "pipefail", "-c", script]
        self._make(self._torch, self._python, "--workingdir=/", *copy)

    def build(self, image: Image) -> Path:
        """Returns the image's archive."""
        if image.needs_torch and not self._exists(self._torch):
            self._make_torch()
        pip = self._box.write(f"{image.name}.conf", "[global]\nno-index=1\nfind-links=/wheels\n")
        self._run(
            "build",
            self._policy,
            "--layers",
            "--isolation=chroot",
            "--env=AWS_EC2_METADATA_DISABLED=true",
            *_OWN_LIMITS,
            f"--build-arg=BASE={self._torch if image.needs_torch else self._python}",
            f"--volume={_WHEELS}:/wheels:ro",
            f"--volume={PACKAGES}:{MOUNTED_PACKAGES}:ro",
            f"--volume={pip}:/etc/pip.conf:ro",
            f"--file={image.dockerfile}",
            f"--tag={image.tag}",
            image.context,
        )
        return self._export(image.tag, image.name)

    def _export(self, tag: str, name: str) -> Path:
        archive = self._output / f"{name}.tar"
        archive.unlink(missing_ok=True)
        self._run("push", self._policy, "--quiet", tag, f"docker-archive:{archive}:{tag}")
        return archive

    def prune(self) -> None:
        """Drops the layers of earlier builds."""
        self._run("rm", "--all")
        self._run("rmi", "--prune")
