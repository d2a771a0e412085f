"""What the user has chosen to serve: which checkpoint, which tensors, and by which ids."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from deltadeck.errors import ConfigError, StateError
from deltadeck.mirror.version import Version
from deltadeck.serve import keys
from deltadeck.serve.cache.index import KeySource
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.catalog.tables import Tables
from deltadeck.store.format import nodes
from deltadeck.store.format.index import join_trees
from deltadeck.store.format.nodes import Dict, Node, Table, TaggedValue
from deltadeck.store.format.records import Checkpoint, Shard


class Selection:
    def __init__(self, step: Any, tables: str | Sequence[str] | None, raw_ids: keys.Keys) -> None:
        if not (step is None or isinstance(step, str)):
            if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
                raise ConfigError(f"step is {step!r}; give a whole number, a tag, or None")
            step = int(step)
        self.step: int | str | None = step
        self._patterns = [tables] if isinstance(tables, str) else list(tables or ())
        self._keys = keys.check_option(raw_ids)
        self.label = repr((self.step, self._patterns, self._keys))
        """A local copy that was made under the same label may be served with the store down."""

    def tensors(
        self, catalog: Catalog, checkpoint: Checkpoint
    ) -> tuple[dict[str, list[Shard]], dict[str, KeySource]]:
        """The shards of each tensor to hold, and the tensors among them that hold raw ids."""
        manifest, names = catalog.manifest(checkpoint.point), set[str]()
        for member in manifest.layout.trees.keys() - {nodes.RNG}:
            for tree in manifest.trees(member):
                names.update(_outside_optimizers(nodes.decode(join_trees({member: tree}))[member]))
        tables = Tables(manifest)
        served = [name for name in tables.names() if name in names and self._matches(name)]
        if self._patterns and not served:
            raise ConfigError(
                f"no tensor of step {checkpoint.step} matches {', '.join(self._patterns)}; names"
                ' are dotted paths, as "model.emb.weight", and optimizer state is never served'
            )
        wanted = _shards(tables, served)
        sources = keys.find_sources(self._keys, wanted, names, checkpoint.step)
        for name in (name for source in sources.values() for name in source.names):
            wanted[name] = _in_order(tables, name)
        keys.check_shapes(sources, wanted)
        return wanted, sources

    def key_sources(self, version: Version) -> dict[str, KeySource]:
        """As `tensors` found them for a version that is held."""
        served = [name for name in version.tables if self._matches(name)]
        return keys.find_sources(self._keys, served, version.tables, version.checkpoint.step)

    def _matches(self, name: str) -> bool:
        return not self._patterns or any(name == p or fnmatchcase(name, p) for p in self._patterns)


def _shards(tables: Tables, names: list[str]) -> dict[str, list[Shard]]:
    found = {}
    for name in names:
        with suppress(StateError):  # It differs among other ranks, and rank 0 has none.
            found[name] = _in_order(tables, name)
    return found


def _in_order(tables: Tables, name: str) -> list[Shard]:
    """A tensor that differs from rank to rank is rank 0's, as in `load`."""
    return sorted(tables.shards(name), key=lambda shard: shard.box)


def _outside_optimizers(node: Node) -> Iterator[str]:
    if isinstance(node, Table):
        yield from () if nodes.is_packed(node.name) else (node.name,)
    elif isinstance(node, TaggedValue) or (isinstance(node, Dict) and not _is_optimizer(node)):
        for child in node.parts if isinstance(node, TaggedValue) else node.values:
            yield from _outside_optimizers(child)


def _is_optimizer(node: Dict) -> bool:
    """True for an optimizer's state dict, wherever it lies. TorchRec's has only `state`."""
    match node.keys, node.values:
        case ["state"], [Dict(values=states)]:
            return all(isinstance(state, Dict) for state in states)
    return "param_groups" in node.keys
