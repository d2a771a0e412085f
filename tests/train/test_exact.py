"""A listed checkpoint restores, bit for bit, the state at its step."""

import random
import tempfile
from collections import Counter, OrderedDict, defaultdict, deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import optim
from torchdata.stateful_dataloader import StatefulDataLoader

import deltadeck
from deltadeck.train.state.pieces import TORCH_DTYPES
from tests.exact import assert_same, deep_copy
from tests.programs import steps
from tests.train.models import Holder, build, restored, train, train_step

OPTIMIZERS = {
    "sgd": (optim.SGD, False),
    "sparse momentum": (partial(optim.SGD, momentum=0.9), True),
    "sparse adagrad": (optim.Adagrad, True),
    "sparse adam": (optim.SparseAdam, True),
    "amsgrad": (partial(optim.Adam, amsgrad=True), False),
    **{
        name: (getattr(optim, name), False)
        for name in ("AdamW", "RMSprop", "NAdam", "ASGD", "Adadelta", "Rprop", "Adafactor")
    },
}
STRAY_WRITES = {
    "none": lambda weight, row: None,
    "data": lambda weight, row: weight.data[row].add_(1),
    "negative zero": lambda weight, row: weight.data[row].zero_().neg_(),
    "one bit": lambda weight, row: weight.data.view(torch.uint8)[row, :1].bitwise_xor_(1),
    "nan": lambda weight, row: weight.data.view(torch.uint8)[row].fill_(255),
    "swap": lambda weight, row: weight.data.copy_(weight.data.roll(1, 0)),
    "new memory": lambda weight, row: setattr(weight, "data", weight.data.clone()),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@settings(max_examples=3)
@given(
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.float16]),
    shapes=st.lists(st.tuples(st.integers(1, 4000), st.integers(1, 37)), min_size=2, max_size=3),
    strays=st.lists(st.sampled_from(list(STRAY_WRITES)), min_size=5, max_size=5),
    seed=st.integers(0, 999),
)
def test_every_listed_checkpoint_equals_a_deep_copy(optimizer, dtype, shapes, strays, seed):
    make_optimizer, sparse = OPTIMIZERS[optimizer]
    dtype = torch.float32 if sparse and dtype.itemsize == 2 else dtype

    def make(seed):
        torch.manual_seed(seed)
        tables = (torch.nn.Embedding(*shape, sparse=sparse, dtype=dtype) for shape in shapes)
        model = torch.nn.ModuleList(tables)
        return {"model": model, "optimizer": make_optimizer(model.parameters(), lr=0.01)}

    state, copies, rng = make(seed), {}, random.Random(seed)
    with tempfile.TemporaryDirectory() as uri:
        with deltadeck.Checkpointer(state, uri, every=1) as ckpt:
            for step, stray in enumerate(strays, ckpt.restore() + 1):
                state["optimizer"].zero_grad()
                for table in state["model"]:
                    table(torch.randint(table.num_embeddings, (8,))).square().sum().backward()
                state["optimizer"].step()
                weight = rng.choice(state["model"]).weight
                STRAY_WRITES[stray](weight, rng.randrange(len(weight)))
                ckpt.step()
                copies[step] = deep_copy(state)
        assert steps(uri)[-1] == len(strays)
        for step in steps(uri):
            assert_same(deltadeck.load(uri, step), copies[step])
            assert_same(restored(make(seed + 1), uri, step), copies[step])


def test_resumed_run_ends_as_an_unbroken_one(uri, tmp_path):
    unbroken = train(build(optimizer=optim.Adam), tmp_path / "unbroken", 9)[9]
    train(build(optimizer=optim.Adam), uri, 3, every=2)
    train(build(optimizer=optim.Adam, seed=1), uri, 7, every=2)
    assert_same(train(build(optimizer=optim.Adam, seed=2), uri, 9, every=2)[9], unbroken)
    assert steps(uri) == [2, 3, 4, 6, 7, 8, 9]


def odd_values():
    generator, matrix = torch.Generator().manual_seed(0), torch.arange(24.0).reshape(4, 6)
    noise = torch.randint(256, (6, 48), dtype=torch.uint8, generator=generator)
    return {
        "dtypes": {
            name: (noise % 2 if name == "bool" else noise.clone()).view(dtype)
            for name, dtype in TORCH_DTYPES.items()
        },
        "views": [matrix.t(), matrix[:, 1:4], matrix[::2], matrix[1], matrix[:1].expand(3, 6)],
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "shapes": [torch.tensor(3), torch.empty(0), torch.empty(0, 4), torch.empty(4, 0)],
        "wide rows": torch.arange(2 * 600 * 2048.0).reshape(2, 600, 2048),
        "sparse": [matrix.to_sparse(), matrix.to_sparse_csr(), matrix.to_sparse_csc()],
        "quantized": [
            torch.quantize_per_tensor(matrix, 0.5, 3, torch.quint8),
            torch.quantize_per_channel(matrix, torch.ones(4), torch.zeros(4), 0, torch.quint8),
        ],
        "arrays": [
            np.arange(5000.0)[::2],
            np.array(["a", "bc"]),
            np.float32(1.5),
            np.zeros((0, 2)),
        ],
        "numbers": [2**200, -(2**63), float("nan"), -0.0, 1j, True, None],
        "containers": [Counter(a=1), OrderedDict(b=2), defaultdict(list), deque([1], 3), {1, 2}],
        "others": [b"\0", bytearray(b"x"), range(3), Path("a"), torch.Size([1]), torch.int8],
        "names": {"a.b": torch.ones(2), "a": {"b": torch.zeros(2)}, 0: matrix + 1, "0": matrix + 2},
        ("tuple", 1): "键/🙂",
    }


def test_every_kind_of_value_comes_back_as_it_was(folder_uri):
    with deltadeck.Checkpointer({"odd": Holder(odd_values())}, folder_uri) as ckpt:
        ckpt.save()
    assert_same(deltadeck.load(folder_uri)["odd"]["value"], odd_values())
    for holder in (Holder(), Holder(odd_values())):
        deltadeck.Checkpointer({"odd": holder}, folder_uri, read_only=True).restore()
        assert_same(holder.value, odd_values())


def test_tied_weights_are_stored_once_and_stay_tied(folder_uri):
    def make():
        model = torch.nn.Sequential(torch.nn.Embedding(9000, 32), torch.nn.Linear(32, 9000))
        model[1].weight = model[0].weight
        return {"model": model}

    state, other = make(), make()
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        ckpt.save()
    assert ckpt.stats.written_bytes < 1.1 * 9000 * 32 * 4
    assert_same(restored(other, folder_uri), deep_copy(state))
    assert other["model"][1].weight is other["model"][0].weight


def test_restore_writes_into_the_existing_memory_whatever_its_layout(folder_uri):
    def make():
        conv = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        return {"model": conv, "slice": torch.randn(50, 9)[:, 2:7], "turned": torch.randn(3, 5).t()}

    state, other = make(), make()
    addresses = [other["model"].weight.data_ptr(), other["slice"].data_ptr()]
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        ckpt.save()
    assert_same(restored(other, folder_uri), deep_copy(state))
    assert addresses == [other["model"].weight.data_ptr(), other["slice"].data_ptr()]


def test_fp32_state_of_bf16_weights_is_not_cast(folder_uri):
    def make():
        weight = torch.nn.Parameter(torch.ones(300, dtype=torch.bfloat16))
        return {"weight": weight, "optimizer": optim.SGD([weight], lr=0.1)}

    state = make()
    extra = {"master": torch.rand(300), "count": torch.tensor([2**40 + 1]), "mode": "fast"}
    state["optimizer"].state[state["weight"]].update(extra)
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        ckpt.save()
    assert_same(restored(make(), folder_uri), deep_copy(state))


def test_tensors_may_appear_vanish_and_change_shape_or_dtype(folder_uri):
    values = [{"a": torch.ones(3000, 4)}, {"a": torch.ones(3001, 4)}, {"b": torch.zeros(1)}]
    values += [{"a": torch.ones(3000, 4).int()}, {"a": torch.ones(3000, 4)}]
    holder = Holder()
    with deltadeck.Checkpointer({"held": holder}, folder_uri, every=1) as ckpt:
        for holder.value in values:
            ckpt.step()
    for step, value in enumerate(values, 1):
        assert_same(deltadeck.load(folder_uri, step)["held"]["value"], value)


@pytest.mark.parametrize("workers", [0, 1])
def test_schedulers_generators_and_the_loader_resume_in_step(tmp_path, workers):
    def run(uri, until, seed):
        random.seed(seed), np.random.seed(seed)
        state = build(seed=seed)
        schedule = optim.lr_scheduler.MultiStepLR(state["optimizer"], [2, 8])
        loader = StatefulDataLoader(range(10), batch_size=2, shuffle=True, num_workers=workers)
        state |= {"schedule": schedule, "data": loader}
        batches, seen = (batch for _ in range(9) for batch in loader), []
        with deltadeck.Checkpointer(state, uri) as ckpt:
            for _ in range(ckpt.restore(), until):
                draws = next(batches).tolist(), random.random(), np.random.rand(), torch.rand(1)
                train_step(state)
                schedule.step()
                ckpt.step()
                seen.append((*draws, schedule.get_last_lr()))
        return seen

    pieces = [run(tmp_path / "broken", until, seed) for seed, until in enumerate((3, 5, 12))]
    assert_same([draw for piece in pieces for draw in piece], run(tmp_path / "whole", 12, 0))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_state_is_captured_before_the_next_write(folder_uri, monkeypatch):
    monkeypatch.setenv("DELTADECK_ARENA", "32Mi")
    state, copies = {"table": torch.randn(200_000, 128, device="cuda")}, {}
    with deltadeck.Checkpointer(state, folder_uri, every=1) as ckpt:
        for step in range(1, 100):
            state["table"][torch.randint(200_000, (500,), device="cuda")] += 1
            copies[step] = deep_copy(state)
            ckpt.step()
    for step in steps(folder_uri):
        other = {"table": torch.empty_like(state["table"])}
        assert_same(restored(other, folder_uri, step), copies[step])
