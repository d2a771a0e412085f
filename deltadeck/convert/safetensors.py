"""The safetensors format, with no need of torch.

The library of that name writes only tensors that are all in memory, so the header is made here.
"""

import base64
from pathlib import Path

import msgspec

from deltadeck.convert.exporting import Selection
from deltadeck.convert.output import writing
from deltadeck.convert.stream import exported_ranges
from deltadeck.errors import StateError
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import nodes
from deltadeck.store.format.geometry import DTYPES
from deltadeck.store.format.records import Count
from deltadeck.verify.tables import box_of

METADATA, STEP, TREES = "__metadata__", "deltadeck.step", "deltadeck.trees"
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000
CODES = {
    **{f"{s}int{bits}": f"{s.upper() or 'I'}{bits}" for s in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}


class Entry(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


def write(store: Store, selection: Selection, path: Path) -> None:
    # Widest items first, so that each tensor is aligned.
    tables = dict(sorted(selection.tables.items(), key=lambda t: -DTYPES[t[1][0].dtype].size))
    trees = base64.b64encode(nodes.encode(selection.trees)).decode()
    header: dict[str, object] = {
        METADATA: {"format": "pt", STEP: str(selection.step), TREES: trees}
    }
    end = 0
    for name, shards in tables.items():
        dtype, shape = shards[0].dtype, shards[0].shape
        if dtype not in CODES or name == METADATA:
            raise StateError(
                f"safetensors cannot hold {name}, of {dtype}; use --format torch or dcp"
            )
        header[name] = Entry(CODES[dtype], shape, (end, end := end + box_of(shards).size))
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise StateError(
            "the state beside the tensors is too large; use --only, or another --format"
        )
    with writing(path) as file:
        file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
        for _, _, matrix in exported_ranges(store, tables):
            file.write(matrix.data)
