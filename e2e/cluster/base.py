"""What the tests need of a cluster, whichever way it was made."""

from abc import ABC, abstractmethod
from pathlib import Path

from e2e.cluster import tools
from e2e.cluster.commands import Word, run, wait_for
from e2e.cluster.images import Image


class Cluster(ABC):
    """Node 1 always runs. Node 2 is started by the tests that want it, and may be lost."""

    def __init__(self, state: Path) -> None:
        self.state = state
        self.kubeconfig = state / "kubeconfig"

    @abstractmethod
    def start(self) -> None:
        """Starts the control plane and node 1, with the images loaded."""

    @abstractmethod
    def load_images(self, images: list[Image]) -> None:
        """Builds images and loads them into the running nodes."""

    @abstractmethod
    def stop(self) -> None:
        """Removes all that `start` made, however far it got."""

    @abstractmethod
    def node_name(self, number: int) -> str: ...

    @abstractmethod
    def power_on(self, number: int) -> None:
        """Boots a node, unless it is running."""

    @abstractmethod
    def power_off(self, number: int) -> None:
        """Kills a node, with no warning to anything on it."""

    @abstractmethod
    def on_node(self, name: str, *command: Word) -> str: ...

    def entry(self) -> list[Word]:
        """What goes before a command that must reach the API server."""
        return []

    def client(self, program: str) -> list[Word]:
        """kubectl or helm, with no way to see the user's own clusters or settings."""
        settings = [f"HOME={self.state}", f"KUBECONFIG={self.kubeconfig}"]
        return [*self.entry(), "env", "-i", *settings, tools.CLIENTS / "bin" / program]

    def kubectl(self, *arguments: Word, stdin: str = "") -> str:
        return run(*self.client("kubectl"), *arguments, stdin=stdin)

    def helm(self, *arguments: Word) -> str:
        return run(*self.client("helm"), *arguments)

    def start_node(self, number: int) -> None:
        """Boots a node and waits until it takes pods."""
        self.power_on(number)
        query = '-o=jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.taints}'
        name = self.node_name(number)
        wait_for(f"{name} to be ready", lambda: self.kubectl("get", "node", name, query) == "True")
