"""The cluster as kind makes it, for hosts where a Docker engine runs."""

import shutil
from pathlib import Path

from e2e.cluster import tools
from e2e.cluster.base import Cluster
from e2e.cluster.commands import Word, run
from e2e.cluster.images import IMAGES, Image


class KindCluster(Cluster):
    @property
    def _name(self) -> str:
        return self.state.name.replace("_", "x")

    def _kind(self, *arguments: Word) -> None:
        run("env", f"KUBECONFIG={self.kubeconfig}", "kind", *arguments, f"--name={self._name}")

    def start(self) -> None:
        if not shutil.which("kind"):
            raise RuntimeError("a Docker engine runs here, so the tests use kind: put it on PATH")
        tools.fetch_clients()
        self._kind("create", "cluster", "--config", Path(__file__).with_name("kind.yaml"))
        self.load_images(IMAGES)
        self.kubectl("taint", "node", self.node_name(1), "node-role.kubernetes.io/control-plane-")
        self.start_node(1)

    def load_images(self, images: list[Image]) -> None:
        for image in images:
            run("docker", "build", "--file", image.dockerfile, "--tag", image.tag, image.context)
            self._kind("load", "docker-image", image.tag)

    def stop(self) -> None:
        if self.kubeconfig.exists():
            self._kind("delete", "cluster")

    def node_name(self, number: int) -> str:
        return f"{self._name}-{'control-plane' if number == 1 else 'worker'}"

    def power_on(self, number: int) -> None:
        run("docker", "start", self.node_name(number))

    def power_off(self, number: int) -> None:
        run("docker", "kill", self.node_name(number))

    def on_node(self, name: str, *command: Word) -> str:
        return run("docker", "exec", name, *command)
