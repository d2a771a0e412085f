"""`python -m benchmarks.restoring [CASE ...]`: each figure beside its yardstick, in one run."""

import logging
import os
import statistics
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from safetensors.torch import load_file, save_file
from torch import nn

import deltadeck
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format import layers
from deltadeck.verify.checkpoints import Verifier

GIB = 1 << 30
ROUNDS = 7
RESTORES = {"base": (26, 0), "deltas": (26, 10), "tables": (1000, 10)}
"""The number of tables, and of deltas of 2% that are saved on top of the base."""
HEADING = "\n### Measured\n"
"""The figures replace all that follows this on their page."""
Action = Callable[[], object]


def model_of(size: int, tables: int, width: int) -> nn.Module:
    rows = size // (tables * width * 4)
    weights = (torch.rand(1, width) + torch.rand(rows, 1) for _ in range(tables))
    return nn.ModuleList(nn.Embedding.from_pretrained(own, freeze=False) for own in weights)


def write(state: dict[str, Any], uri: Path, deltas: int) -> None:
    with deltadeck.Checkpointer(state, uri, every="1h") as ckpt:
        ckpt.save(keep=False)
        for _ in range(deltas):
            for table in state["model"].parameters():
                table.data[torch.randperm(len(table))[: len(table) // 50]] += 1
            ckpt.step()
            ckpt.save(keep=False)


def restore(state: dict[str, Any], uri: Path, start: deltadeck.WarmStart | None = None) -> None:
    with deltadeck.Checkpointer(state, uri, read_only=True, init_from=start) as ckpt:
        ckpt.restore()


def verify(uri: Path) -> None:
    catalog = Catalog(open_store(uri))
    Verifier(catalog).verify(catalog.find().point)


def compare(case: str, what: str, ours: Action, yardstick: str, theirs: Action) -> str:
    """A row with the median times of alternate runs. The first of each fills the page cache."""
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS + 1):
        for own, action in zip(times, (ours, theirs), strict=True):
            started = time.perf_counter()
            result = action()
            own.append(time.perf_counter() - started)
            del result
    a, b = (1000 * statistics.median(own[1:]) for own in times)
    return f"| {case} | {what} | {a:.0f} | {yardstick} | {b:.0f} | {b / a:.2f} |"


def restores(folder: Path, size: int, width: int, tables: int, deltas: int) -> Iterator[str]:
    model, uri, file = model_of(size, tables, width), folder / "run", folder / "model.safetensors"
    write({"model": model}, uri, deltas)
    save_file(model.state_dict(), file)
    catalog = Catalog(open_store(uri))
    shards = catalog.manifest(catalog.find().point).stored_shards()
    case = f"{tables:,} tables, {max(len(layers.deltas(shard)) for shard in shards)} deltas"

    def copied() -> object:
        return {name: tensor.clone() for name, tensor in load_file(file).items()}

    def into_model() -> object:
        return model.load_state_dict(load_file(file))

    yield compare(case, "`load`", lambda: deltadeck.load(uri), "safetensors, copied out", copied)
    yield compare(case, "`verify`", lambda: verify(uri), "safetensors", into_model)


def warm_start(folder: Path, size: int, width: int) -> Iterator[str]:
    """Half of the state is Adagrad's. Every table grows by a tenth."""

    def state_of(size: int) -> dict[str, Any]:
        model = model_of(size // 2, 26, width)
        return {"model": model, "optimizer": torch.optim.Adagrad(model.parameters())}

    old, grown, start = state_of(size), state_of(size * 11 // 10), deltadeck.WarmStart(folder / "a")
    write(old, folder / "a", 0)
    yield compare(
        f"{size / GIB:g} GiB, grown by a tenth",
        "`WarmStart`",
        lambda: restore(grown, folder, start),
        "`restore`",
        lambda: restore(old, folder / "a"),
    )


def main(
    cases: Annotated[list[str] | None, typer.Argument(help="base, deltas, tables, warm")] = None,
    gib: Annotated[float, typer.Option(help="The model's size; twice this for warm.")] = 1,
    width: Annotated[int, typer.Option(help="Floats in a row.")] = 128,
    page: Annotated[Path | None, typer.Option(help="A page to write the figures to.")] = None,
) -> None:
    logging.getLogger("deltadeck").setLevel(logging.ERROR)
    rows = ["| Case | Ours | ms | Yardstick | ms | Times as fast |", "|---|---|---|---|---|---|"]
    print(*rows, sep="\n")
    for case in cases or [*RESTORES, "warm"]:
        with tempfile.TemporaryDirectory() as folder:
            if case == "warm":
                results = warm_start(Path(folder), int(2 * gib * GIB), width)
            else:
                results = restores(Path(folder), int(gib * GIB), width, *RESTORES[case])
            for row in results:
                print(row, flush=True)
                rows.append(row)
    if page:
        method = (
            f"By `python -m benchmarks.restoring`, on {len(os.sched_getaffinity(0))} cores: medians"
            f" of {ROUNDS} alternate runs from the page cache, on {gib:g} GiB in rows of"
            f" {4 * width} bytes. A delta is 2% of the rows. safetensors checks nothing, and is"
            " timed with `load_state_dict` unless its tensors are copied out."
        )
        above = page.read_text().partition(HEADING)[0]
        page.write_text(
            f"{above}{HEADING}\n{textwrap.fill(method, 100)}\n\n" + "\n".join(rows) + "\n"
        )


if __name__ == "__main__":
    typer.run(main)
