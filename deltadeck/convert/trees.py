"""What the converters ask of a state's trees."""

from collections.abc import Iterator, Mapping, Sequence

from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import Dict, Node, Table, TaggedValue
from deltadeck.train.restore.combine import combine


def one_tree(encoded: Sequence[bytes]) -> dict[str, Node]:
    """Combine the trees in an export. Release 0.1 wrote one for each rank that differed."""
    ranks = [nodes.decode(data) for data in encoded]
    return {
        name: combine([trees[name] for trees in ranks if name in trees], True, (name,))
        for name in {name: None for trees in ranks for name in trees}
    }


def plain_tables(trees: Mapping[str, Node]) -> set[str]:
    """Name the tensors that lie in dicts and lists alone. The others are parts of a value."""

    def walk(node: Node) -> Iterator[str]:
        if isinstance(node, Table):
            yield node.name
        elif isinstance(node, Dict) or (isinstance(node, TaggedValue) and node.kind == "list"):
            for child in node.values if isinstance(node, Dict) else node.parts:
                yield from walk(child)

    return {name for node in trees.values() for name in walk(node)}
