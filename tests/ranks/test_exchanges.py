"""Eight real ranks: what the exchanges give, what they cost, and a run from end to end."""

import psutil
import pytest
import torch
import torch.distributed as dist

import deltadeck
from deltadeck.train.distributed.ranks import Ranks
from tests.exact import assert_same
from tests.programs import steps

pytestmark = pytest.mark.xdist_group("ranks")


def connections():
    return sum(c.status == "ESTABLISHED" for c in psutil.Process().net_connections("tcp"))


def exchanges():
    dist.barrier()
    before, rank = connections(), dist.get_rank()
    ranks = Ranks()

    def fails():
        if rank in (3, 5):
            raise deltadeck.Damaged(f"on {rank}")

    with pytest.raises(deltadeck.Damaged, match="on 3"):
        ranks.each(fails)
    with pytest.raises(deltadeck.DeltaDeckError if rank else ZeroDivisionError, match="division"):
        ranks.assign(lambda: 0, lambda views: [1 / view for view in views])
    assert ranks.each(lambda: rank) == rank
    assert ranks.maximum(lambda: [rank, -1 - rank]) == [7, -1]
    assert (ranks.any(lambda: rank == 6), ranks.any(lambda: rank == 8)) == (True, False)
    assert ranks.lead(lambda: f"from {rank}") == "from 0"
    assert ranks.decide(lambda: str(rank) * rank, max) == "7777777"
    assert ranks.assign(lambda: "x" * rank, lambda views: views[::-1]) == "x" * (7 - rank)
    made = connections() - before
    dist.barrier()
    return made


def test_exchanges_reach_eight_ranks_without_connecting_every_pair(on_ranks):
    leader, *others = on_ranks(8, exchanges)
    assert leader == 7 and max(others) <= 5


def trains_to(last):
    state = {"own": torch.full((50, 4), float(dist.get_rank())), "same": torch.zeros(9)}
    with deltadeck.Checkpointer(state, every=2) as ckpt:
        start = ckpt.restore()
        for step in range(start, last):
            state["own"][step] += 1
            state["same"] += 1
            ckpt.step()
    return start, state


def trains_twice():
    return trains_to(3), trains_to(5)


def test_eight_ranks_checkpoint_and_resume(on_ranks, pod, folder_uri):
    pod.kill()
    pod.__init__(pod.directives.parent, arena="128Mi")
    runs = on_ranks(8, trains_twice)
    assert steps(folder_uri) == [2, 3, 4, 5]
    for rank, ((first, _), (second, state)) in enumerate(runs):
        assert (first, second) == (0, 3)
        assert state["own"][:, 0].tolist() == [rank + 1] * 5 + [rank] * 45
        assert_same(deltadeck.load(folder_uri, rank=rank), state)
