"""Requests and replies of the Open Inference Protocol (KServe v2), with binary tensors.

There is one model. An input is named after a table and holds ids, and the output of that name
holds their rows. An output that has no input is that whole tensor.
"""

import math
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from deltadeck.errors import ConfigError
from deltadeck.mirror.version import Ids, Version
from deltadeck.serve.cache import lookups
from deltadeck.serve.cache.lookups import BadLookup
from deltadeck.serve.cache.tiers import Tiers

MODEL = "embeddings"
HEADER_LENGTH = "Inference-Header-Content-Length"
MARKS = ":defaulted"
"""Ends the name of the output that marks which of a table's ids got the default vector."""

_INTEGERS = {f"{u}int{n}".upper(): f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)}
_DATATYPES = {dtype: name for name, dtype in _INTEGERS.items()} | {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
}
_JSON_BYTES = 64
"""What a number costs on its way into JSON, against the reply's limit."""


class TooLarge(ConfigError):
    """A reply would pass its limit."""


class _Parameters(msgspec.Struct):
    binary_data_size: Annotated[int, msgspec.Meta(ge=0)] | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    shared_memory_region: None = None
    """Refused, as is `classification`."""
    classification: None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)


class _Input(_Output, kw_only=True):
    datatype: str
    shape: Annotated[
        list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]], msgspec.Meta(max_length=8)
    ]
    data: list[Any] | None = None


class _Request(msgspec.Struct):
    inputs: list[_Input] = []
    outputs: list[_Output] = []
    id: str | None = None
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)


class Reply(NamedTuple):
    header: bytes
    tensors: list[memoryview]
    """What follows the JSON."""


def metadata(version: Version) -> dict[str, Any]:
    tables = [table for table in version.tables.values() if table.dtype in _DATATYPES]
    return {
        "name": MODEL,
        "versions": [str(version.checkpoint.step)],
        "platform": "deltadeck",
        "inputs": [
            {"name": t.name, "datatype": "INT64", "shape": [-1]} for t in tables if t.has_rows
        ],
        "outputs": [
            {
                "name": table.name,
                "datatype": _DATATYPES[table.dtype],
                "shape": [-1, *table.shape[1:]] if table.has_rows else table.shape,
            }
            for table in tables
        ],
    }


def infer(tiers: Tiers, body: bytes, header_length: str | None, limit: int) -> tuple[int, Reply]:
    """The step, and the reply to a request. Its tensors take at most `limit` bytes."""
    request, inputs = _parse(body, header_length)
    binary_default = request.parameters.binary_data_output
    binary = {
        output.name: binary_default if (own := output.parameters.binary_data) is None else own
        for output in request.outputs
    } or dict.fromkeys(inputs, binary_default)
    asked = {name.removesuffix(MARKS) for name in binary}
    inputs = {name: ids for name, ids in inputs.items() if name in asked}
    dense = [name for name in binary if name.removesuffix(MARKS) not in inputs]
    with tiers.gate.pin():
        _check_size(tiers, inputs, dense, binary, limit)
        step, found = tiers.lookup(inputs)
        tensors = tiers.whole(dense)
    for name, (rows, marks) in found.items():
        if name in binary:
            tensors[name] = rows
        if marks is not None or name + MARKS in binary:  # Whether asked for or not.
            tensors[name + MARKS] = np.zeros(inputs[name].shape, bool) if marks is None else marks
            binary.setdefault(name + MARKS, binary.get(name, False))

    outputs = [_describe(name, tensors[name], as_bytes) for name, as_bytes in binary.items()]
    header: dict[str, Any] = {"model_name": MODEL, "model_version": str(step), "outputs": outputs}
    header |= {"parameters": {"step": step}} | ({} if request.id is None else {"id": request.id})
    raw = [tensors[n].reshape(-1).view(np.uint8).data for n, as_bytes in binary.items() if as_bytes]
    return step, Reply(msgspec.json.encode(header), raw)


def _parse(body: bytes, header_length: str | None) -> tuple[_Request, dict[str, Ids]]:
    try:
        offset = len(body) if header_length is None else int(header_length)
        if not 0 <= offset <= len(body):
            raise ValueError(f"{HEADER_LENGTH} is {offset}, but there are {len(body)} bytes")
        request = msgspec.json.decode(memoryview(body)[:offset], type=_Request)
    except (ValueError, RecursionError) as error:
        raise BadLookup(f"the request is malformed: {error}") from None
    inputs = {}
    for tensor in request.inputs:
        name, count, size = tensor.name, math.prod(tensor.shape), tensor.parameters.binary_data_size
        if tensor.datatype not in _INTEGERS:
            raise BadLookup(f"the ids for {name} are {tensor.datatype}; send INT64 or INT32")
        if math.prod(filter(None, tensor.shape)) > len(body):
            raise BadLookup(f"input {name} cannot be of shape {tensor.shape}")
        if name in inputs:
            raise BadLookup(f"two inputs are named {name}; send its ids as one")
        if (size is None) == (tensor.data is None):
            raise BadLookup(f"input {name} needs either data or a binary_data_size")
        data: Any = tensor.data
        if size is not None:
            dtype = np.dtype(_INTEGERS[tensor.datatype])
            if size != count * dtype.itemsize or offset + size > len(body):
                raise BadLookup(f"the bytes of input {name} do not fit its shape, {tensor.shape}")
            data, offset = np.frombuffer(body, dtype, count, offset), offset + size
        try:
            inputs[name] = lookups.as_ids(data, name).reshape(tensor.shape)
        except ValueError as error:
            raise BadLookup(f"input {name} of shape {tensor.shape}: {error}") from None
    if offset != len(body):
        raise BadLookup(f"the request has {len(body) - offset:,} bytes that no input claims")
    if not inputs and not request.outputs:
        raise BadLookup("the request is empty; send ids as an input that is named after a table")
    return request, inputs


def _check_size(
    tiers: Tiers, inputs: dict[str, Ids], dense: list[str], binary: dict[str, bool], limit: int
) -> None:
    tables, size = tiers.current().tables, 0
    for name in (*inputs, *dense):
        if table := tables.get(name):
            if table.dtype not in _DATATYPES:
                raise BadLookup(f"{name} is of {table.dtype}, which the protocol has no type for")
            shape = (inputs[name].size, *table.shape[1:]) if name in inputs else table.shape
            count, itemsize = math.prod(shape), table.array_dtype.itemsize
        else:
            vector = tiers.defaults.vector(name) if name in inputs else None
            count, itemsize = 0 if vector is None else vector.size * inputs[name].size, 4
        size += count * (itemsize if binary.get(name, True) else _JSON_BYTES)
    if size > limit:
        raise TooLarge(
            f"the reply would take {size:,} bytes and the limit is {limit:,}; ask for fewer rows,"
            " or for binary data, or raise --max-reply"
        )


def _describe(name: str, tensor: NDArray[Any], binary: bool) -> dict[str, Any]:
    output = {"name": name, "datatype": _DATATYPES[tensor.dtype.name], "shape": tensor.shape}
    if binary:
        return output | {"parameters": {"binary_data_size": tensor.nbytes}}
    if tensor.dtype.kind not in "iub":
        tensor = tensor.astype(np.float64)
        if not np.isfinite(tensor).all():
            raise BadLookup(f"{name} holds NaN or infinity, which JSON cannot; ask for binary data")
    return output | {"data": tensor.reshape(-1).tolist()}
