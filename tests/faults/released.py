"""The run behind `stores/`: a small store for each release, which every later one must open.

`python -m tests.faults.released` adds this release's. Never change one that is there, nor
`state_at`, which says what they all hold.
"""

import os
from collections import OrderedDict
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

import deltadeck
from deltadeck.merge import run
from deltadeck.store.backends.uri import open_store
from tests.faults.crashes import EAGER
from tests.train.models import Holder

STORES = Path(__file__).parent / "stores"
_DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float64 complex64 float8_e4m3fn"


def state_at(step, timeline):
    """Worked out with no random numbers, which another NumPy or torch might draw otherwise."""
    table = torch.arange(640 * 9, dtype=torch.float32).reshape(640, 9)
    for past in range(1, step + 1):
        table[past :: 11 + past] += 0.5 if past < 3 else timeline
    small = torch.arange(6).reshape(2, 3) * step
    extras = {name: small.to(getattr(torch, name)) for name in _DTYPES.split()}
    extras["scalar"], extras["empty"] = torch.tensor(-0.0), torch.empty(0, 3)
    extras["plain"] = OrderedDict(
        text="é/埋", numbers=(step, 1 << 70, 0.1, None), data=b"\0", array=np.arange(3, dtype="<i2")
    )
    return {"table": {"value": table}, "extras": {"value": extras}}


def _train(uri, timeline, first, last):
    """The first timeline has two ranks, each with half of the table. The second has one."""
    state = {name: Holder(None) for name in ("table", "extras")}

    def show(step):
        values = {name: held["value"] for name, held in state_at(step, timeline).items()}
        if timeline == 1:
            from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

            mesh = init_device_mesh("cpu", (2,))
            values["table"] = distribute_tensor(values["table"], mesh, [Shard(0)])
        for name, value in values.items():
            state[name].value = value

    show(0)
    with deltadeck.Checkpointer(state, uri, every=100) as ckpt:
        for step in range(ckpt.restore(first or None) + 1, last + 1):
            show(step)
            ckpt.step()
            ckpt.save(keep=step == 1)
            ckpt.wait()
            if step == 4:
                run.merge(open_store(uri), replace(EAGER, grace=3600))


def write(folder):
    from tests.ranks.launcher import launch

    folder.mkdir(parents=True)
    for ranks, *run_ in ((2, 1, 0, 3), (1, 2, 2, 6)):
        for rank in launch(_train, ranks, (str(folder), *run_), dict(os.environ)):
            assert not rank.code, rank.log


if __name__ == "__main__":
    write(STORES / version("deltadeck"))
