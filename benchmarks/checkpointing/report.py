"""From results to the tables of docs/benchmarks.md."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.checkpointing.suite import Results
from benchmarks.checkpointing.systems import CACHED, DCP, DLROVER, LOOKUPS, OURS, SAFETENSORS
from benchmarks.checkpointing.trial import Figures
from deltadeck.units import format_size

_TITLES = {
    "interval": "Shortest interval",
    "apart": "With merges elsewhere",
    "marking": "Marking",
    "stall": "Stall",
    "lost": "Training lost",
    "merging": "Merging",
    "durable": "Until durable",
    "restore": "Restore",
    "written": "Written",
    "memory": "Extra memory",
}


def seconds(value: float) -> str:
    if math.isinf(value):
        return "over 600 s"
    if abs(value) >= 0.9995:
        return f"{value:.0f} s" if value >= 100 else f"{value:.{1 + (value < 10)}f} s"
    return f"{value * 1e3:.0f} ms" if value >= 0.01 else f"{value * 1e3:.1f} ms"


def times(ratio: float) -> str:
    if not ratio:
        return "none"
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.1f}x" if ratio >= 2 else f"{ratio:.2f}x"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def best_peer(figures: Figures, figure: str) -> tuple[float, str]:
    return min((own[figure], name) for name, own in figures.items() if name not in (OURS, LOOKUPS))


def gain(figures: Figures, figure: str, ours: str = OURS, peer: str | None = None) -> float:
    """A peer's figure, by default the best one's, divided by DeltaDeck's."""
    theirs = figures[peer][figure] if peer else best_peer(figures, figure)[0]
    own = figures[ours][figure]
    # Noise can make the training that was lost seem less than the stall, which it cannot be.
    return theirs / (max(own, figures[ours].get("stall", 0)) if figure == "lost" else own)


def _systems(figures: Figures, columns: Sequence[str], compared: Sequence[str]) -> str:
    def cell(figure: str, value: float) -> str:
        if figure in ("written", "memory"):
            return format_size(max(int(value), 0))
        return seconds(value) if value else ""

    names = sorted(figures, key=lambda name: (name != OURS, name != LOOKUPS))
    lines = [[name, *(cell(c, figures[name][c]) for c in columns)] for name in names]
    for name, mode in ((OURS, "default"), (LOOKUPS, "lookups")):
        if name in figures:
            gains = (
                f"**{times(gain(figures, c, name))}**" if c in compared else "" for c in columns
            )
            lines.append([f"**Best peer ÷ DeltaDeck, {mode}**", *gains])
    return table(("", *map(_TITLES.__getitem__, columns)), lines)


def frequency(results: Results) -> str:
    text = _systems(
        results[""],
        ("interval", "apart", "lost", "merging", "marking", "written"),
        ["interval", "apart"],
    )
    return f"{text}\n\nA step of 240 samples takes {seconds(results[''][OURS]['step'])}."


def folder(results: Results) -> str:
    compared = ("stall", "lost", "durable", "written")
    return _systems(results[""], (*compared, "memory"), compared)


def minio(results: Results) -> str:
    compared = ("stall", "lost", "durable", "restore", "written")
    return _systems(results[""], compared, compared)


def restart(results: Results) -> str:
    lines = [
        [
            name + ", from shared memory" * (name == DLROVER),
            *map(seconds, (own["restore"], own["slowest"])),
            *(
                [format_size(own["read"]), *map(seconds, (own["lost"], own["usual"]))]
                if own["lost"]
                else [""] * 3
            ),
        ]
        for name, own in results[""].items()
    ]
    head = "", "Restore", "The slowest", "Most read from MinIO", "Training lost, mean", "Median"
    return table(head, lines)


def sweep(results: Results, title: str) -> str:
    lines = []
    for label, figures in results.items():
        ours, (theirs, peer) = figures[OURS], best_peer(figures, "stall")
        cells = {title: label, "Best peer's stall": f"{seconds(theirs)}, {peer.split()[0]}"}
        for head, name, figure in (
            ("Stall, gain", OURS, "stall"),
            ("With lookups, gain", LOOKUPS, "stall"),
            ("Until durable, gain", OURS, "durable"),
        ):
            if figure in figures.get(name, ()):
                cells[head] = (
                    f"{seconds(figures[name][figure])}, {times(gain(figures, figure, name))}"
                )
        lines.append(cells | {"Written ÷ changed": f"{ours['written'] / ours['changed']:.3f}"})
    return table(list(lines[0]), [list(cells.values()) for cells in lines])


def restores(results: Results) -> str:
    chains = {"base": "a base", "deltas": "ten deltas"}
    lines = [
        [
            f"{label}, {chain}",
            "cold" if cold else "warm",
            seconds(figures[OURS][figure]),
            *(
                f"{seconds(figures[peer][figure])}, {times(gain(figures, figure, peer=peer))}"
                for peer in (SAFETENSORS, DCP)
            ),
        ]
        for label, figures in results.items()
        for key, chain in chains.items()
        for cold in ("", ", cold")
        if (figure := key + cold) in figures[OURS]
    ]
    return table(("", "Page cache", OURS, "safetensors, gain", "`dcp.load`, gain"), lines)


def long_run(results: Results) -> str:
    figures = dict(results[""])
    idle = f"`step()` with nothing due takes {figures.pop('idle')['step'] * 1e6:.1f} microseconds."
    lines = [
        [
            f"{int(mark):,}",
            *map(seconds, (f["restore"], f["ls"])),
            *map(format_size, (f["stored"], f["memory"])),
        ]
        for mark, f in figures.items()
    ]
    head = ("Checkpoints", "Restore", "`deltadeck ls`", "Stored", "Trainer and sidecar")
    return f"{table(head, lines)}\n\n{idle}"


RENDERERS: dict[str, Callable[[Results], str]] = {
    "frequency": frequency,
    "folder": folder,
    "rows": lambda results: sweep(results, "Row"),
    "dirty": lambda results: sweep(results, "Dirty"),
    "tables": lambda results: sweep(results, "Tables"),
    "restores": restores,
    "minio": minio,
    "restart": restart,
    "shares": lambda results: sweep(results, "Dirty"),
    "sizes": lambda results: sweep(results, "Size"),
    "long_run": long_run,
}


def targets(sections: dict[str, Results]) -> str:
    """Every gain that has a target. Over several row widths it is the least."""
    deck, main, bucket = (sections[name][""] for name in ("frequency", "folder", "minio"))
    (dirty,), (small,) = sections["dirty"].values(), sections["tables"].values()
    few, many, many_small = sections["restores"].values()
    widths, copy = sections["rows"].values(), sections["restart"][""]
    gains = [
        ("Checkpoint frequency at 1% loss", gain(deck, "interval"), 24),
        ("The same with lookups", gain(deck, "interval", LOOKUPS), 24),
        ("2% dirty: stall, rows of 64 to 512 bytes", min(gain(f, "stall") for f in widths), 1.8),
        ("The same with lookups", min(gain(f, "stall", LOOKUPS) for f in widths), 10),
        ("2% dirty: training lost", gain(main, "lost"), 15),
        ("The same with lookups", gain(main, "lost", LOOKUPS), 24),
        ("2% dirty: until durable", gain(main, "durable"), 20),
        ("Every row dirty: stall", gain(dirty, "stall"), 0.9),
        ("Every row dirty: until durable", gain(dirty, "durable"), 1),
        ("1,000 small tables: stall", gain(small, "stall"), 2),
        ("1,000 small tables: restore, on `dcp.load`", gain(many_small, "deltas", peer=DCP), 3),
        ("Restore of a base, on safetensors", gain(few, "base", peer=SAFETENSORS), 1),
        ("The same with ten deltas", gain(few, "deltas", peer=SAFETENSORS), 0.7),
        ("The same in 1,000 tables", gain(many, "deltas", peer=SAFETENSORS), 0.4),
        ("Restore from MinIO after a merge", gain(bucket, "restore"), 2.5),
        ("Restart from the node's copy, on MinIO", gain(copy, "restore", CACHED, OURS), 5),
        ("The same, on DLRover's shared memory", gain(copy, "restore", CACHED, DLROVER), 0.8),
        ("Training lost with the copy, on without", gain(copy, "lost", CACHED, OURS), 0.8),
    ]
    lines = [
        [case, times(value), f"{target:g}x", "met" if value >= target else "short"]
        for case, value, target in gains
    ]
    return table(("", "Gain", "Target", ""), lines)


def write_section(page: Path, name: str, text: str) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end -->`."""
    marked = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.S)
    page.write_text(marked.sub(lambda _: text + "\n", page.read_text(), count=1))
