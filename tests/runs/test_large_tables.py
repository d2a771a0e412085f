import pytest
import torch
from torch import nn, optim

import deltadeck
from deltadeck.cli.main import app

ROWS = 70_000


CASES = {
    "weight decay": (optim.AdamW, {}, "weight_decay=0.01 moves every row"),
    "Adam": (optim.Adam, {"warm": True}, "dense Adam's moments keep moving"),
    "momentum": (lambda p: optim.SGD(p, momentum=0.9), {"warm": True}, "momentum=0.9 keeps"),
    "decaying state": (optim.RMSprop, {"warm": True}, "state[model.emb.weight].square_avg changes"),
    "L2": (optim.Adagrad, {"l2": 1}, "look for L2 in the loss"),
    "tied": (optim.Adagrad, {"l2": 1, "tied": True}, "tied to model.out.weight"),
    "no optimizer": (None, {}, "no optimizer in the state trains it"),
    "nothing amiss": (optim.Adagrad, {}, None),
}


def train(uri, make_optimizer, warm=False, l2=0, tied=False):
    """`warm` looks every row up once. The wide dense layer always changes whole."""
    model = nn.ModuleDict({"emb": nn.Embedding(ROWS, 16), "wide": nn.Linear(1024, 1024)})
    if tied:
        model["out"] = nn.Linear(16, ROWS, bias=False)
        model.out.weight = model.emb.weight
    state = {"model": model}
    if make_optimizer:
        state["optimizer"] = optimizer = make_optimizer(model.parameters())
    with deltadeck.Checkpointer(state, uri, every=1) as ckpt:
        for step in range(6):
            if make_optimizer:
                ids = torch.arange(ROWS if warm and not step else 64)
                loss = model.emb(ids).sum() + model.wide.weight.sum()
                optimizer.zero_grad()
                (loss + l2 * model.emb.weight.square().sum()).backward()
                optimizer.step()
            else:
                model.emb.weight.data += 1
            ckpt.step()
            ckpt.wait()


@pytest.mark.parametrize("case", CASES)
def test_a_table_that_changes_whole_is_explained_once_and_by_inspect(
    case, pod, folder_uri, caplog, capsys
):
    make_optimizer, options, cause = CASES[case]
    train(folder_uri, make_optimizer, **options)
    warnings = [message for message in caplog.messages if "almost all of" in message]
    app(["inspect", folder_uri], standalone_mode=False)
    shown = [line for line in capsys.readouterr().out.splitlines() if "almost all of" in line]

    assert len(warnings) == len(shown) == bool(cause)
    if cause:
        assert cause in shown[0] and shown[0] in warnings[0]
        assert "model.emb.weight" in shown[0] and "wide" not in shown[0]
    app(["inspect", folder_uri, "--step", "1"], standalone_mode=False)
    assert "almost all of" not in capsys.readouterr().out
