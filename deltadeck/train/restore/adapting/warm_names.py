"""Applies a WarmStart's names and patterns: which stored tensor each of today's comes from."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from deltadeck.errors import ConfigError, StateError
from deltadeck.train.restore import advice
from deltadeck.train.restore.patterns import matching, under
from deltadeck.train.restore.warm_start import WarmStart


class Names(NamedTuple):
    origins: dict[str, str]
    """The stored name of each of today's tensors that is loaded."""
    renumbered: dict[str, str]
    """The key of `WarmStart.rows` for each table that has one."""
    missing: list[str]
    """Today's tensors that the checkpoint lacks, although no pattern allows that."""
    new: list[str]
    excluded: set[str]
    """Tensors and optimizers."""
    gone: list[str]


def resolve(
    start: WarmStart,
    live: Collection[str],
    optimizers: Collection[str],
    stored: Collection[str],
    step: int,
) -> Names:
    """`live` has the tensors of all ranks, so that a pattern which matches none is a mistake."""

    def matched(patterns: Iterable[str], argument: str, names: Collection[str]) -> set[str]:
        found: set[str] = set()
        for pattern in patterns:
            if not (own := matching(pattern, names)):
                raise ConfigError(
                    f"\"{pattern}\" in WarmStart's {argument} matches nothing; today's state has"
                    f" {advice.nearest(pattern, live)}"
                )
            found.update(own)
        return found

    renamed = _rename(start, stored, step)
    for old, own in start.rename.items():
        if not any(under(name, own) for name in live):
            raise ConfigError(
                f'WarmStart renames "{old}" to "{own}", which matches nothing; today\'s state has'
                f" {advice.nearest(own, live)}"
            )
    excluded = matched(start.exclude, "exclude", [*live, *optimizers, *renamed])
    may_be_new = matched(start.new, "new", live)
    wanted = [name for name in live if name not in excluded]
    absent = [name for name in wanted if name not in renamed]
    return Names(
        origins={name: renamed[name] for name in wanted if name in renamed},
        renumbered={name: key for key in start.rows for name in matched([key], "rows", live)},
        missing=[name for name in absent if name not in may_be_new],
        new=[name for name in absent if name in may_be_new],
        excluded=excluded,
        gone=[old for name, old in renamed.items() if name not in live],
    )


def lacking(name: str, stored: Collection[str], step: int) -> StateError:
    return StateError(
        f"step {step} has no {name}; list it in WarmStart's new=, or give its old name in rename=."
        f" Step {step} has {advice.nearest(name, stored)}"
    )


def _rename(start: WarmStart, stored: Collection[str], step: int) -> dict[str, str]:
    """Each stored tensor, by today's name. One that is renamed displaces one that had that name."""
    moved: dict[str, str] = {}
    prefixes, used = sorted(start.rename, key=len, reverse=True), set()
    for old in stored:
        if fitting := [prefix for prefix in prefixes if under(old, prefix)]:
            used.update(fitting)
            name = start.rename[fitting[0]] + old.removeprefix(fitting[0])
            if moved.setdefault(name, old) != old:
                raise ConfigError(f"WarmStart renames both {moved[name]} and {old} to {name}")
    for prefix in start.rename.keys() - used:
        raise ConfigError(
            f'"{prefix}" in WarmStart\'s rename matches nothing; step {step} has'
            f" {advice.nearest(prefix, stored)}"
        )
    taken = set(moved.values())
    return moved | {name: name for name in stored if name not in taken and name not in moved}
