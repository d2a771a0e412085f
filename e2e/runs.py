"""Making a run fail, reading its trainer's log, and comparing its end with an unbroken run's."""

import re
import subprocess
import time
from collections.abc import Callable

from e2e.cluster.commands import wait_for
from e2e.manifests import Manifest
from e2e.minio import Minio
from e2e.space import Space, container_status, name_of

STARTED = r"process began at ([\d.]+)"
FINISHED = r"finished step (\d+) digest \w+"
RESUMED = r"resumed at step (\d+) from .* (\d+) of \d+ objects written by merges"
SOURCES = r"resumed at step .* s; (.+) from the node's copy and (.+) from the store"


def first_step(space: Space, pod: Manifest) -> tuple[int, float]:
    """The first step that `trainer.py` took in this container, and when."""
    found = space.wait_log(pod, r"trained step (\d+) at ([\d.]+)")
    return int(found[1]), float(found[2])


def last_step(log: str) -> int:
    return int(re.findall(r"trained step (\d+)", log)[-1])


def finish(space: Space, pods: list[Manifest]) -> list[re.Match[str]]:
    """Ends `trainer.py`, and returns each rank's last line."""
    first_step(space, pods[0])
    space.execute(pods[0], "touch", "/tmp/finish")
    return [space.wait_log(pod, FINISHED) for pod in pods]


def assert_finishes_as_if_unbroken(
    space: Space, minio: Minio, pods: list[Manifest], *env: str
) -> int:
    """Ends the run, trains as many steps with no DeltaDeck, and compares every rank's bits."""
    endings = finish(space, pods)
    steps = int(endings[0][1])
    script = 'for RANK in $(seq 0 $((WORLD_SIZE - 1))); do RANK=$RANK python "$@" & done; wait'
    group = [f"WORLD_SIZE={len(pods)}", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500", *env]
    unbroken = minio.run("env", *group, "sh", "-c", script, "sh", "/e2e/trainer.py", steps)
    expected = [line[0] for line in re.finditer(r"finished step \d+ digest \w{64}", unbroken)]
    assert sorted(ending[0] for ending in endings) == sorted(expected)
    return steps


class Run:
    """A workload that is made to fail, and timed as it comes back."""

    def __init__(
        self, space: Space, measured: Callable[[str], None], size: int, *objects: Manifest
    ) -> None:
        self.space, self._measured, self._size = space, measured, size
        started = time.time()
        space.apply(*objects)
        self.pods = space.wait_trainers(size)
        self.step, stepped = first_step(space, self.pods[0])
        self._own_start = stepped - started
        self.restarts = 0

    def survive(self, what: str, fail: Callable[[], object], counted: bool = True) -> None:
        durable = self.space.wait_checkpoint(self.step)
        failed = time.time()
        fail()
        self.pods = self.space.wait_trainers(self._size, after=self.pods)
        self.step, stepped = first_step(self.space, self.pods[0])
        assert self.step > durable
        self.restarts += counted
        wait_for("the restart to be over", lambda: "cause" not in self.space.status()["recovery"])
        assert self.space.status()["restarts"] == self.restarts
        began = max(float(self.space.wait_log(pod, STARTED)[1]) for pod in self.pods)
        self._measured(
            f"{what}, {self._size} pod(s): first resumed step after {stepped - failed:.1f} s, of "
            f"which {began - failed:.1f} s until the last process began; "
            f"the first start took {self._own_start:.1f} s; container restarts so far: "
            f"{[container_status(pod)['restartCount'] for pod in self.pods]}"
        )

    def survive_stop(self, what: str, stop: Callable[[], object], counted: bool = True) -> None:
        """Also checks that no step is lost, and that an event says so."""
        follow = [*self.space.cluster.client("kubectl"), "logs", "--follow", "--container=trainer"]
        follow += [f"--namespace={self.space.name}", name_of(self.pods[0])]
        with subprocess.Popen(list(map(str, follow)), stdout=subprocess.PIPE, text=True) as log:
            log.stdout.readline()
            self.survive(what, stop, counted)
            stopped = last_step(log.stdout.read())
        assert self.step == stopped + 1
        self.space.wait_event("Stopped", f"at step {stopped}, which is saved")

    def survive_eviction(self, pod: Manifest) -> None:
        self.survive_stop("eviction", lambda: self.space.evict(pod))

    def causes(self) -> str:
        return "\n".join(event["message"] for event in self.space.events("TrainerFailed"))
