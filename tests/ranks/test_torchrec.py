"""What TorchRec keeps outside its state dicts, and what cannot be resharded."""

import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torchrec.distributed.train_pipeline import (
    StagedTrainPipeline,
    TrainPipelineBase,
    TrainPipelineSparseDist,
)
from torchrec.distributed.train_pipeline.pipeline_stage import PipelineStage
from torchrec.optim import RowWiseAdagrad

import deltadeck
from deltadeck.train.integrations.torchrec.kernels import fused_kernels
from tests.exact import assert_same
from tests.programs import steps
from tests.ranks import jobs, torchrec_jobs
from tests.ranks.jobs import whole
from tests.ranks.test_resuming import resume
from tests.ranks.torchrec_jobs import CPU, ROWS, SHARDINGS, batch_of, tables
from tests.test_docs import snippets

pytestmark = pytest.mark.xdist_group("ranks")

FUSED = SHARDINGS[:3]
rowwise = partial(tables, "EXACT_ROWWISE_ADAGRAD")


def refusals(uri, build, others):
    resume(build, uri, 2)
    errors = []
    for other in others:
        job = other()
        with (
            pytest.raises(deltadeck.StateError) as refusal,
            deltadeck.Checkpointer(job.state, uri, read_only=True) as ckpt,
        ):
            ckpt.restore()
        errors.append(str(refusal.value))
        with deltadeck.Checkpointer(job.state, uri, read_only=True) as ckpt:
            assert ckpt.restore(exclude=["optimizer"]) == 2
    return errors


def test_optimizer_state_that_another_plan_cannot_take_is_refused_by_name(on_ranks, folder_uri):
    others = [
        partial(rowwise, columns=4),
        partial(rowwise, plan={"data_parallel": "row_wise"}),
        partial(rowwise, plan={"table_wise": "data_parallel"}),
    ]
    for split, fused, dense in on_ranks(2, refusals, folder_uri, rowwise, others):
        assert "column_wise.momentum1 has 12,000 rows but step 2 has 6,000" in split
        assert "data_parallel.weight was trained by another optimizer" in fused
        assert "table_wise.weight was trained by another optimizer" in dense


def rowwise_on_matrices(parameters):
    return RowWiseAdagrad([parameter for parameter in parameters if parameter.dim() == 2])


@pytest.mark.parametrize(
    ("fused", "dense"),
    [("EXACT_ADAGRAD", torch.optim.Adagrad), ("EXACT_ROWWISE_ADAGRAD", rowwise_on_matrices)],
)
def test_a_table_keeps_its_state_between_a_fused_optimizer_and_another(
    on_ranks, folder_uri, fused, dense
):
    build = partial(tables, fused, dense=dense)
    swapped = partial(build, plan={"data_parallel": "row_wise", "table_wise": "data_parallel"})
    saved = on_ranks(2, resume, build, folder_uri, 4)[0][-1]
    restored = on_ranks(2, resume, swapped, folder_uri, 5)[0][1]
    was_dense, was_fused = (
        f"optimizer.state.bags.embedding_bags.{name}.weight"
        for name in ("data_parallel", "table_wise")
    )
    assert restored.pop(f"{was_fused}.step") == saved.pop(f"{was_dense}.step") == 4
    for now, before in (
        (f"{was_dense}.data_parallel.momentum1", f"{was_dense}.sum"),
        (f"{was_fused}.sum", f"{was_fused}.table_wise.momentum1"),
    ):
        assert saved[before].any()
        assert_same(restored.pop(now).flatten(), saved.pop(before).flatten())
    assert_same(restored, saved)


def concatenations(uri):
    """The sizes of what is concatenated in restores of tables with two shards on each rank."""
    sizes = []
    for number, dtensors in enumerate([False, True]):
        build = partial(tables, names=["column_wise"], columns=4, dtensors=dtensors)
        saved, job = resume(build, uri / str(number), 1)[-1], build()
        with (
            deltadeck.Checkpointer(job.state, uri / str(number), read_only=True) as ckpt,
            mock.patch("torch.cat", wraps=torch.cat) as cat,
        ):
            ckpt.restore()
        sizes += [sum(part.numel() for part in call.args[0]) for call in cat.call_args_list]
        assert_same(whole(job.state), saved)
    return sizes


def test_several_column_shards_on_one_rank_take_no_second_copy(on_ranks, tmp_path):
    assert all(size < ROWS for sizes in on_ranks(2, concatenations, tmp_path) for size in sizes)


def rolled_back(uri):
    """The state has no optimizer, so only the model leads to the fused one."""
    job = rowwise(names=["table_wise"])
    model = job.state["model"]
    kernels = fused_kernels(model)

    def look():
        counters = [(k.iter.item(), k.iter_cpu.item(), k.get_learning_rate()) for k in kernels]
        return counters, whole({"model": model, "optimizer": model.fused_optimizer})

    with deltadeck.Checkpointer({"model": model}, uri, every="1h") as ckpt:
        job.train()
        ckpt.step()
        job.train()
        ckpt.save()  # Only the rank with the tables sees that this step was taken.
        saved = look()
        for group in model.fused_optimizer.param_groups:
            group["lr"] = 7.0
        job.train()
        assert ckpt.restore() == 2
        assert_same(look(), saved)
    return saved[0]


def test_a_fused_optimizer_is_saved_unasked_with_its_counters(on_ranks, folder_uri):
    assert on_ranks(2, rolled_back, folder_uri) == [[], [(2, 2, pytest.approx(0.1))] * 2]


def breaks_out(uri):
    state = tables().state
    model, optimizer = state.values()
    dense = optimizer.optimizers[1][1]
    for given in (dense, optimizer):
        with deltadeck.Checkpointer({"model": model, "optimizer": given}, uri) as ckpt:
            ckpt.restore(exclude=["optimizer"])
            ckpt.save()  # A Checkpointer that never wrote saves nothing at its end.
            model(batch_of(SHARDINGS, [0]))[0].backward()
            given.step()
    with deltadeck.Checkpointer(state, uri, read_only=True) as ckpt:
        return ckpt.restore()


def test_a_keyed_optimizers_step_counts_though_no_step_call_followed(on_ranks, folder_uri):
    assert on_ranks(1, breaks_out, folder_uri) == [2]


class Cursor:
    """Gives batches, and also holds a count of steps, which no fetch touches."""

    def __init__(self):
        self.state = {"position": torch.tensor(0), "steps": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def epoch(self):
        while self.state["position"] < 4:
            self.state["position"] += 1
            yield batch_of(SHARDINGS, [int(self.state["position"])])


def replays_from_each_step(uri, kind):
    """Two epochs that end in StopIteration, and then all that follows each step, again."""
    state, cursor = tables().state, Cursor()
    pipeline = kind(*state.values(), CPU)

    def train(after_step):
        seen = []
        while cursor.state["steps"] < 8:
            batches = cursor.epoch()
            with pytest.raises(StopIteration):
                while True:
                    seen += pipeline.progress(batches).tolist()
                    cursor.state["steps"] += 1
                    after_step()
            cursor.state["position"].zero_()
            if kind is TrainPipelineBase:
                pipeline.__init__(*state.values(), CPU)
        return seen, whole(state)

    with deltadeck.Checkpointer({**state, "data": cursor}, uri) as ckpt:
        seen, final = train(ckpt.save)
        for step in (6, 4, 3, 2, 1):
            assert ckpt.restore(step) == cursor.state["steps"] == step
            assert_same(train(lambda: None), (seen[step:], final))
    return seen


@pytest.mark.parametrize("kind", [TrainPipelineSparseDist, TrainPipelineBase])
def test_a_pipeline_resumes_at_any_step_of_an_epoch(on_ranks, folder_uri, kind):
    [seen] = on_ranks(1, replays_from_each_step, folder_uri, kind)
    assert seen == [1, 2, 3, 4] * 2


def test_a_staged_pipeline_that_reads_the_state_is_refused(folder_uri):
    cursor, stream = Cursor(), torch.Stream("cpu")
    pipeline = StagedTrainPipeline([PipelineStage("copy", id, stream)], compute_stream=stream)
    with (
        deltadeck.Checkpointer({"data": cursor}, folder_uri),
        pytest.raises(deltadeck.StateError, match='reads "data" ahead'),
    ):
        pipeline.progress(cursor.epoch())


def runs_the_manual(uri):
    state = torchrec_jobs.pipelined().state
    names = {**state, "loader": state["data"], "device": CPU, "uri": uri, "total_steps": 3}
    [snippet] = snippets("docs/torchrec.md", "python")
    exec(snippet, {**globals(), **names})


def test_the_manuals_loop_runs(on_ranks, folder_uri):
    on_ranks(1, runs_the_manual, folder_uri)
    assert steps(folder_uri) == [3]


def checks_lookups(uri, build, stray_ids):
    job = build()
    with deltadeck.Checkpointer(job.state, uri, every=1, track="lookups") as ckpt:
        for step in range(7):
            job.train()
            if stray_ids and step > 3:
                job.state["model"](batch_of(FUSED, range(4), 3 * ROWS))[0].backward()
            ckpt.step()
        ckpt.wait()
        expected = whole(job.state)
        with deltadeck.Checkpointer(job.state, uri, read_only=True) as reader:
            assert reader.restore() == 7
        assert_same(whole(job.state), expected)


def warnings_of(ranks):
    assert not any(rank.code for rank in ranks), "\n".join(rank.log for rank in ranks)
    return [line for line in ranks[0].log.splitlines() if "scanned" in line]


def test_lookups_follow_every_sharding_and_ids_out_of_range(outcomes, folder_uri):
    build = partial(rowwise, names=FUSED)
    assert warnings_of(outcomes(2, checks_lookups, folder_uri, build, True)) == []


@pytest.mark.parametrize(
    ("build", "cause"),
    [(torchrec_jobs.managed_collisions, "evictions"), (jobs.ddp, "other ranks' updates")],
)
def test_lookups_scan_tables_that_change_otherwise(outcomes, folder_uri, build, cause):
    [warning] = warnings_of(outcomes(2, checks_lookups, folder_uri, build, False))
    assert cause in warning


def test_a_program_without_torchrec_does_not_import_it(folder_uri):
    program = (
        "import sys, torch, deltadeck\n"
        "state = {'model': torch.nn.Embedding(9, 4)}\n"
        "deltadeck.Checkpointer(state, sys.argv[1], track='lookups').close()\n"
        "assert not {'torchrec', 'fbgemm_gpu'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, folder_uri], check=True)
