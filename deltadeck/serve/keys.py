"""Which tables are looked up by raw id, and which tensors hold those ids."""

import re
from collections.abc import Collection, Mapping
from typing import Literal

import numpy as np

from deltadeck.errors import ConfigError
from deltadeck.serve.cache.index import KeySource
from deltadeck.serve.cache.sets import MAX_ROWS
from deltadeck.store.format.records import Shard

Keys = Mapping[str, str] | Literal["auto"] | None

_MANAGED_TABLE = re.compile(
    r"(?P<parent>.*)\._embedding_module\.(?:embedding_bags|embeddings)\.(?P<table>[^.]+)\.weight"
)
_MANAGER = "{parent}._managed_collision_collection._managed_collision_modules.{table}."


def check_option(keys: Keys) -> Keys:
    if keys is None or (isinstance(keys, str) and keys == "auto"):
        return keys
    if not (isinstance(keys, Mapping) and all(isinstance(n, str) for n in (*keys, *keys.values()))):
        raise ConfigError(
            f'keys is {keys!r:.200}; write "auto", or map each table to the name of the tensor that'
            ' holds its ids, as {"model.emb.weight": "model.emb.keys"}'
        )
    return dict(keys)


def find_sources(
    keys: Keys, served: Collection[str], stored: Collection[str], step: int
) -> dict[str, KeySource]:
    """The source of ids for each served table that has one. `stored` names every tensor."""
    if keys != "auto":
        sources = {table: KeySource(name) for table, name in (keys or {}).items()}
        for table, source in sources.items():
            if table not in served:
                raise ConfigError(f"keys names {table}, which step {step} does not serve")
            if source.keys not in stored:
                raise ConfigError(f"keys names {source.keys}, which step {step} does not have")
        return sources
    sources = {}
    for match in filter(None, map(_MANAGED_TABLE.fullmatch, served)):
        manager = _MANAGER.format(**match.groupdict())
        for source in (
            KeySource(
                f"{manager}_mch_sorted_raw_ids",
                f"{manager}_mch_remapped_ids_mapping",
                np.iinfo(np.int64).max,
            ),
            KeySource(f"{manager}_hash_zch_identities", free=-1),
        ):
            if all(name in stored for name in source.names):
                sources[match.string] = source
    if not sources:
        raise ConfigError(
            f'keys is "auto", but step {step} serves none of TorchRec\'s managed-collision tables;'
            " map each table to the tensor that holds its ids"
        )
    return sources


def check_shapes(sources: dict[str, KeySource], shards: dict[str, list[Shard]]) -> None:
    """Each source must hold one integer for each row of its table."""
    for table, source in sources.items():
        rows = (shards[table][0].shape or (0,))[0]
        if rows > MAX_ROWS:
            raise ConfigError(f"{table} has {rows:,} rows; one with keys may have {MAX_ROWS:,}")
        for tensor in (shards[name][0] for name in source.names):
            # TorchRec's 32-bit identities are hashes of the ids.
            kinds = "u?int[0-9]+" if source.free is None else "int64"
            if tensor.shape not in ((rows,), (rows, 1)) or not re.fullmatch(kinds, tensor.dtype):
                raise ConfigError(
                    f"{tensor.name} is {tensor.dtype} of shape {tensor.shape}, so it cannot hold"
                    f" the ids of {table}; give an int64 for each of its {rows:,} rows"
                )
