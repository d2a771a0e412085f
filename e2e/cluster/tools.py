"""Fetches the programs that a cluster is made of into `.tools/`. Nothing goes machine-wide."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from e2e.cluster.commands import run

REPOSITORY = Path(__file__).resolve().parents[2]
ROOT = (REPOSITORY / ".tools").resolve() / "e2e"
CLIENTS = ROOT / "clients"
SERVERS = ROOT / "servers"
BUILDER = ROOT / "builder"
DEBIAN = ROOT / "debian"
KUBERNETES = "1.34"


def once(folder: Path, recipe: object, make: Callable[[], object]) -> None:
    """Makes a folder, unless an earlier run finished making it from the same recipe."""
    stamp, wanted = folder.with_suffix(".stamp"), f"{folder} {recipe}"
    if not (folder.exists() and stamp.exists() and stamp.read_text() == wanted):
        stamp.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        make()
        stamp.write_text(wanted)


def conda(prefix: Path, *arguments: str) -> None:
    """Installs packages of conda-forge."""
    if not shutil.which("micromamba"):
        raise RuntimeError("the end-to-end tests fetch their programs with micromamba: install it")
    command = ["micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", *arguments]
    once(prefix, arguments, lambda: run(*command))


def unpack_debian(folder: Path, *packages: str) -> None:
    """Unpacks Debian packages, without their dependencies."""
    lists = ROOT / "apt"
    apt = ["apt-get", "-qq", "-o", f"Dir::State::lists={lists}", "-o", "Dir::Cache::pkgcache="]
    apt += ["-o", "Dir::Cache::srcpkgcache=", "-o", "APT::Sandbox::User=root"]
    (lists / "partial").mkdir(parents=True, exist_ok=True)
    run(*apt, "update")
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as downloads:
        run(*apt, "download", *packages, cwd=downloads)
        for package in Path(downloads).glob("*.deb"):
            run("dpkg", "--extract", package, folder)


def fetch_clients() -> None:
    conda(CLIENTS, f"kubernetes-client={KUBERNETES}", "kubernetes-helm", "minio-server")


def fetch_servers() -> None:
    """What kind would have brought in its node image, and an image builder."""
    kubernetes = [f"kubernetes-{part}={KUBERNETES}" for part in ("server", "node")]
    conda(SERVERS, *kubernetes, "etcd", "runc", "cni-plugins", "coredns")
    conda(BUILDER, "buildah", "netavark")
    nft = ["nftables", "libnftables1", "libnftnl11", "libjansson4", "libmnl0", "libxtables12"]
    packages = ["containerd", "catatonit", "libedit2", *nft]
    once(DEBIAN, packages, lambda: unpack_debian(DEBIAN, *packages))
