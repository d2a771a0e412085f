"""The operator, as Helm installs it."""

from pathlib import Path

from e2e.cluster.base import Cluster
from e2e.cluster.commands import wait_for
from e2e.cluster.images import PRODUCT, Image
from e2e.cluster.tools import REPOSITORY
from e2e.manifests import Manifest
from e2e.space import Space

CHART = REPOSITORY / "charts/deltadeck"


def _options(image: Image, settings: tuple[str, ...]) -> list[str]:
    repository, tag = image.tag.split(":")
    values = [f"image.repository={repository}", f"image.tag={tag}", "pollSeconds=1", *settings]
    return [f"--set={value}" for value in values]


class Release:
    def __init__(self, cluster: Cluster) -> None:
        self.space = Space(cluster, "deltadeck-system").create()
        self._helm = lambda *words: cluster.helm(*words, f"--namespace={self.space.name}")

    def install(self, *settings: str, chart: Path = CHART, image: Image = PRODUCT) -> None:
        """Installs or upgrades, and waits until only the new replicas are left."""
        self._helm("upgrade", "--install", "deltadeck", chart, *_options(image, settings))
        self.wait_ready()

    def render(self, *settings: str) -> str:
        """The manifests as a tool gets them that does not show Helm the cluster."""
        return self._helm("template", "deltadeck", CHART, *_options(PRODUCT, settings))

    def wait_ready(self) -> None:
        self.space.kubectl("rollout", "status", "deployment/deltadeck", "--timeout=180s")
        wait_for("the old replicas to end", lambda: len(self.pods()) == 2)

    def uninstall(self) -> None:
        self._helm("uninstall", "deltadeck")
        wait_for("the replicas to end", lambda: not self.pods())

    def pods(self) -> list[Manifest]:
        return self.space.get("pods")["items"]

    def leader(self) -> Manifest:
        holder = wait_for("a leader", lambda: self.space.get("lease", "deltadeck"))
        return self.space.get("pod", holder["spec"]["holderIdentity"])

    def log(self) -> str:
        return self.space.kubectl("logs", "-l=app.kubernetes.io/name=deltadeck", "--tail=30")
