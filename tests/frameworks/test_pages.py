"""Runs the Python of docs/frameworks.md and docs/convert.md."""

import pytest
import torch

import deltadeck
from deltadeck.cli.export import Format, export
from tests.exact import assert_same, deep_copy
from tests.frameworks.fit import EXAMPLES, Recommender
from tests.programs import steps
from tests.test_docs import snippets
from tests.train.models import build, train

pytestmark = pytest.mark.filterwarnings("ignore")


class Plain(Recommender):
    validation_step = None

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters())


def test_the_frameworks_page_trains_and_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit, compiled, scaled = snippets("docs/frameworks.md", "python")
    exec(fit, {"module": Plain(), "dataset": EXAMPLES})
    names = build() | {"torch": torch, "deltadeck": deltadeck, "uri": "run", "device": "cpu"}
    exec(compiled, names)
    names |= {"scaler": torch.amp.GradScaler("cpu"), "total_steps": 2}
    exec(scaled, names | {"micro_batches": lambda step: torch.arange(3)})
    assert (steps("runs/first")[-1], steps("run")[-1]) == (3, 2)


def test_the_convert_page_loads_both_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = train(build(), "run", 1)[1]
    export("run", "model.safetensors", only=["model"])
    export("run", "checkpoint", Format.dcp)
    export("run", "checkpoint.pt")
    for snippet in snippets("docs/convert.md", "python"):
        exec(snippet, dict(state := build(seed=1)))
        assert_same(deep_copy(state)["model"], expected["model"])
