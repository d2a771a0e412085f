import json

import torch

import deltadeck
from tests.programs import cli, listed
from tests.train.models import Holder


def test_inspect_shows_what_changed_and_what_a_restore_reads(pod, folder_uri):
    table, still = torch.zeros(1000, 16), torch.ones(500, 16)
    state = {"[red]table": table, "still": still, "tied": Holder(table)}
    with deltadeck.Checkpointer(state, folder_uri, every=1) as ckpt:
        for rows in (1000, 30, 50):
            table[:rows] += 1
            ckpt.step()

    report = json.loads(cli("inspect", folder_uri, "--json").stdout)
    changing, constant, tied = report["tables"]
    assert (changing["name"], changing["shape"]) == ("[red]table", [1000, 16])
    assert (changing["changed_bytes"], changing["deltas"]) == (50 * 64, 2)
    assert (constant["changed_bytes"], constant["deltas"]) == (0, 0)
    assert (tied["same_as"], tied["restore_bytes"]) == ("[red]table", 0)
    checksums = 6 * 8
    assert report["restore_bytes"] == 1500 * 64 + 80 * (64 + 4) + checksums

    lines = cli("inspect", folder_uri, "--step", 2).stdout.splitlines()
    assert " ".join(lines[1].split()) == "[red]table 1,000 x 16 62.5 KiB 3.0% 1 64.5 KiB"
    assert lines[-2].startswith("step 2, 1 rank(s): a restore reads 95.8 KiB from 2 object(s)")


def test_inspect_names_state_by_its_parameter_and_keeps_its_shares_after_a_merge(pod, folder_uri):
    name = "embedding_" * 20
    model = torch.nn.ModuleDict({name: torch.nn.Embedding(5000, 16)})
    optimizer = torch.optim.Adagrad(model.parameters())
    with deltadeck.Checkpointer({"model": model, "opt": optimizer}, folder_uri, every=1) as ckpt:
        for rows in (1, 4000, 4000, 500):
            optimizer.zero_grad()
            model[name](torch.arange(rows)).sum().backward()
            optimizer.step()
            ckpt.step()
    cli("merge", folder_uri)

    rows = {line.split()[0]: line.split() for line in cli("inspect").stdout.splitlines()}
    for label in (f"model.{name}.weight", f"opt.state[model.{name}.weight].sum"):
        assert rows[label][6:8] == ["10.0%", "0"]


def test_the_sizes_shown_are_all_that_the_store_gained(pod, folder_uri, tmp_path):
    values = {"vocabulary": {f"id {n}": n for n in range(20_000)}, "weight": torch.rand(5000, 16)}
    gained, stored = [], 0
    with deltadeck.Checkpointer({"values": values}, folder_uri, every=1) as ckpt:
        for step in range(3):
            values["weight"][step] += 1
            values["vocabulary"][f"new {step}"] = values["note"] = torch.rand(500).numpy().tobytes()
            ckpt.step()
            ckpt.wait()
            total = sum(path.stat().st_size for path in (tmp_path / "store/objects").iterdir())
            gained.append(total - stored)
            stored = total

    assert [row["bytes"] for row in listed(folder_uri)] == gained
    report = json.loads(cli("inspect", "--json").stdout)
    rows = sum(table["changed_bytes"] for table in report["tables"])
    assert rows + report["other_bytes"] == gained[-1] == ckpt.stats.last_written_bytes
    assert "values.vocabulary" in cli("inspect").stdout.partition("Python value")[0]


def test_inspect_of_an_empty_store_says_so(tmp_path):
    done = cli("inspect", tmp_path, check=False)
    assert (done.returncode, done.stderr) == (1, f"deltadeck: {tmp_path} holds no checkpoint\n")
