"""The programs that kind runs, each machine a box, for hosts with no Docker engine."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from e2e.cluster import tools
from e2e.cluster.base import Cluster
from e2e.cluster.box import Box, check_machine
from e2e.cluster.buildah import Buildah
from e2e.cluster.commands import Word
from e2e.cluster.control_plane import start_control_plane
from e2e.cluster.images import IMAGES, Image
from e2e.cluster.node import load_image, start_node


class LocalCluster(Cluster):
    def __init__(self, state: Path) -> None:
        super().__init__(state)
        self._hub = Box(state, "control-plane")
        self._boxes = {name: Box(state, name) for name in ("builder", "node1", "node2")}

    def start(self) -> None:
        check_machine()
        tools.fetch_clients()
        tools.fetch_servers()
        start_control_plane(self, self._hub)
        self.power_on(1)
        self.load_images(IMAGES)
        self.start_node(1)

    def load_images(self, images: list[Image]) -> None:
        """The archives that this leaves serve nodes that start later."""
        box = self._boxes["builder"]
        box.start()
        buildah = Buildah(box, self.state)
        nodes = [node for node in self._boxes.values() if node is not box and node.pid]

        def load(archive: Path) -> None:
            for node in nodes:
                load_image(node, archive)

        try:
            load(buildah.make_pause())
            buildah.make_python()
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda image: load(buildah.build(image)), images))
            buildah.prune()
        finally:
            box.stop()

    def stop(self) -> None:
        for box in [*self._boxes.values(), self._hub]:
            box.stop()

    def node_name(self, number: int) -> str:
        return f"node{number}"

    def power_on(self, number: int) -> None:
        box = self._boxes[self.node_name(number)]
        if box.pid is None:
            images = [] if box.folder.exists() else sorted(self.state.glob("*.tar"))
            start_node(self, self._hub, box, number, images)

    def power_off(self, number: int) -> None:
        self._boxes[self.node_name(number)].stop()

    def on_node(self, name: str, *command: Word) -> str:
        return self._boxes[name].run(*command)

    def entry(self) -> list[Word]:
        return self._hub.network()
