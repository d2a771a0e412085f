"""The copy drill: the node's copy is harmed at random moments, while trainers live and die."""

import itertools
import os
import random
import shutil
import threading
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

from deltadeck import settings
from deltadeck.merge import run
from deltadeck.store.backends.uri import open_store
from tests.faults.crashes import EAGER, Trainer
from tests.faults.processes import Pod
from tests.faults.workload import History, Life

ROWS = 40_000


class Vandal:
    """Each of its public methods is one harm to the copies in a folder."""

    HARMS = ("damaged", "emptied", "swapped", "made stale", "filled", "robbed of a file")

    def __init__(self, cache, foreign, rng):
        self._cache, self._foreign, self._rng = cache, foreign, rng
        self._earlier = cache.with_name("earlier")

    def harm(self, name):
        with suppress(OSError, IndexError, ValueError):  # The copy changes under it.
            getattr(self, name.split()[0])()

    def damaged(self):
        with self._rng.choice(self._files()).open("r+b") as file:
            file.seek(self._rng.randrange(os.fstat(file.fileno()).st_size))
            file.write(self._rng.randbytes(8))

    def robbed(self):
        self._rng.choice(self._files()).unlink()

    def emptied(self):
        for copy in self._cache.iterdir():
            shutil.rmtree(copy)

    def swapped(self):
        """For another run's, which has the same shapes, and objects of the same names."""
        self._replace_by(self._foreign)

    def made(self):
        """Stale: put back as it was at the last call."""
        copy = self._rng.choice(list(self._cache.iterdir()))
        now = shutil.copytree(copy, self._earlier.with_name(f"now-{self._rng.random()}"))
        if self._earlier.exists():
            self._replace_by(self._earlier)
            shutil.rmtree(self._earlier)
        now.rename(self._earlier)

    def filled(self):
        """Past its size, so that every write is refused until the filler is removed."""
        folder = self._rng.choice(list(self._cache.glob("*/objects")))
        (folder / "filler").write_bytes(bytes(16 << 20))

    def _replace_by(self, other):
        copy = self._rng.choice(list(self._cache.iterdir()))
        shutil.rmtree(copy)
        shutil.copytree(other, copy, dirs_exist_ok=True)

    def _files(self):
        return [*self._cache.glob("*/objects/*"), *self._cache.glob("*/deltadeck-copy")]


def copy_drill(uri, folder, seed, lives):
    """Every life's restore is compared with the history. Returns the count of each harm."""
    rng, history, counts = random.Random(seed), History(ROWS), Counter()
    cache, other = Path(folder, "own"), Path(folder, "other")
    cache.mkdir(parents=True)
    with Life(f"{folder}/other-run", History(ROWS), 999, cache=other) as life:
        life.train(6)
    vandal = Vandal(cache, next(other.iterdir()), rng)
    variables = {settings.CACHE: str(cache), settings.CACHE_SIZE: "16Mi"}
    with closing(Pod(uri, variables)) as pod:
        for number, harm in enumerate(itertools.islice(itertools.cycle(Vandal.HARMS), lives)):
            strike = threading.Timer(rng.uniform(0, 0.6), vandal.harm, [harm])
            strike.start()
            trainer = Trainer(uri, history, pod.environment)
            try:
                trainer.order(rng.randint(1, 16))
                trainer.finish()
                trainer.order(rng.randint(1, 16))
                strike.join()
                if rng.random() < 0.5:  # Just before the next restore, which must then meet it.
                    vandal.harm(harm)
                    counts[f"copy {harm}"] += 1
            finally:
                trainer.kill()
            counts[f"copy {harm}"] += 1
            if number % 5 == 4:
                run.merge(open_store(uri), EAGER)
        assert "Traceback" not in pod.log.read_text()
    history.audit(uri)
    return counts
