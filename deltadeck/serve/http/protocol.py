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
from deltadeck.mirror.version import Ids
from deltadeck.serve.cache import lookups
from deltadeck.serve.cache.lookups import BadLookup, Bags
from deltadeck.serve.cache.tiers import Tiers, WouldWait
from deltadeck.serve.cache.view import View

MODEL = "embeddings"
HEADER_LENGTH = "Inference-Header-Content-Length"
DEFAULTED, OFFSETS, WEIGHTS = ":defaulted", ":offsets", ":weights"
"""These follow a table's name: in the output that marks default rows, and in inputs for pooling."""

_INTEGERS = {
    f"{u}int{n}".upper(): np.dtype(f"{u}int{n}") for u in ("", "u") for n in (8, 16, 32, 64)
}
_FLOATS = {f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)}
_DATATYPES = {dtype.name: name for name, dtype in (_INTEGERS | _FLOATS).items()}
_DATATYPES |= {"bool": "BOOL", "bfloat16": "BF16"}
_JSON_BYTES = 64
"""What a number costs on its way into JSON, against the reply's limit."""
_JSON_NUMBERS = 4096
"""How many numbers are encoded at a time, which holds the GIL."""
_SMALL_BYTES = 64 << 10
"""Reading a whole tensor of up to this size is not worth a thread."""


class TooLarge(ConfigError):
    """A reply would pass its limit."""


class NotServed(ConfigError):
    """A request names a model or a step that is not the one being served."""


class _Parameters(msgspec.Struct, frozen=True, gc=False):
    binary_data_size: Annotated[int, msgspec.Meta(ge=0)] | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    step: int | str | None = None
    pooling: str | None = None
    shared_memory_region: None = None
    """Refused, as is `classification`."""
    classification: None = None


class _Output(msgspec.Struct, gc=False):
    name: str
    parameters: _Parameters = _Parameters()


class _Input(_Output, kw_only=True):
    datatype: str
    shape: Annotated[
        list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]], msgspec.Meta(max_length=8)
    ]
    data: list[Any] | None = None


class _Request(msgspec.Struct, gc=False):
    inputs: list[_Input] = []
    outputs: list[_Output] = []
    id: str | None = None
    model_version: int | str | None = None
    parameters: _Parameters = _Parameters()


_decode, _encode = msgspec.json.Decoder(_Request).decode, msgspec.json.Encoder().encode


class Query(NamedTuple):
    """What a request asks for."""

    lookups: dict[str, tuple[Ids, Bags | None]]
    outputs: dict[str, bool]
    """The name of each output, and whether it is to be binary."""
    steps: list[int | str]
    """Each step that the request names."""
    id: str | None
    places: dict[str, tuple[np.dtype[Any], int, int]]
    """The type, number and offset in the body of each binary input of integers."""


class Reply(NamedTuple):
    header: bytes
    tensors: list[memoryview]
    """The bytes that follow the JSON."""


def metadata(view: View) -> dict[str, Any]:
    tables = [table for table in view.tables.values() if table.dtype in _DATATYPES]
    return {
        "name": MODEL,
        "versions": [str(view.step)],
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


def check_steps(view: View, steps: list[int | str]) -> None:
    for step in steps:
        if str(step) != str(view.step):
            raise NotServed(f"step {view.step} is being served, not {step!s:.100}")


def parse(body: bytes, header_length: bytes | None, steps: list[int | str]) -> Query:
    """`steps` are those that the URL names."""
    try:
        offset = len(body) if header_length is None else int(header_length)
        if not 0 <= offset <= len(body):
            raise ValueError(f"{HEADER_LENGTH} is {offset}, but there are {len(body)} bytes")
        request = _decode(body[:offset])
    except (ValueError, RecursionError) as error:
        raise BadLookup(f"the request is malformed: {error}") from None
    arrays: dict[str, NDArray[Any]] = {}
    places = {}
    for tensor in request.inputs:
        if tensor.name in arrays:
            raise BadLookup(f"two inputs are named {tensor.name}; send its ids as one")
        arrays[tensor.name] = _array(tensor, body, offset)
        if tensor.data is None and tensor.datatype in _INTEGERS:
            places[tensor.name] = _INTEGERS[tensor.datatype], arrays[tensor.name].size, offset
        offset += tensor.parameters.binary_data_size or 0
    if offset != len(body):
        raise BadLookup(f"the request has {len(body) - offset:,} bytes that no input claims")
    wanted, binary = _lookups(request, arrays), request.parameters.binary_data_output
    outputs = {
        output.name: binary if (own := output.parameters.binary_data) is None else own
        for output in request.outputs
    } or dict.fromkeys(wanted, binary)
    if not outputs:
        raise BadLookup("the request is empty; send ids as an input that is named after a table")
    if request.outputs:
        wanted = {n: each for n, each in wanted.items() if n in outputs or n + DEFAULTED in outputs}
    named = [tensor.parameters.step for tensor in (*request.inputs, *request.outputs)]
    named += request.parameters.step, request.model_version
    steps = steps + [step for step in named if step not in (None, "")]
    return Query(wanted, outputs, steps, request.id, places)


def _array(tensor: _Input, body: bytes, offset: int) -> NDArray[Any]:
    name, shape, size = tensor.name, tensor.shape, tensor.parameters.binary_data_size
    weights, count = name.endswith(WEIGHTS), math.prod(shape)
    dtype = (_FLOATS if weights else _INTEGERS).get(tensor.datatype)
    if dtype is None:
        kinds = "FP32" if weights else "INT64 or INT32"
        raise BadLookup(f"input {name} is {tensor.datatype}; send {kinds}")
    if (count or math.prod(filter(None, shape))) > len(body):
        raise BadLookup(f"input {name} cannot be of shape {shape}")
    if (size is None) == (tensor.data is None):
        raise BadLookup(f"input {name} needs either data or a binary_data_size")
    if size is not None:
        if size != count * dtype.itemsize or offset + size > len(body):
            raise BadLookup(f"the bytes of input {name} do not fit its shape, {shape}")
        return np.ndarray(shape, dtype, body, offset).astype(dtype if weights else np.int64)
    try:
        if weights:
            return np.array(tensor.data, np.float64).reshape(shape)
        if tensor.datatype == "UINT64":  # NumPy would make floats of large ones beside small ones.
            numbers = msgspec.convert(np.array(tensor.data, object).ravel().tolist(), list[int])
            return np.array(numbers, dtype).astype(np.int64).reshape(shape)
        return lookups.as_ids(tensor.data, name).reshape(shape)
    except (ValueError, TypeError, OverflowError) as error:
        raise BadLookup(f"input {name} of shape {shape}: {error}") from None


def _lookups(
    request: _Request, arrays: dict[str, NDArray[Any]]
) -> dict[str, tuple[Ids, Bags | None]]:
    """Each table's ids and bags. The request's pooling applies to the inputs that have bags."""
    found, pooling = {}, request.parameters.pooling
    for tensor in request.inputs:
        name, own, bags = tensor.name, tensor.parameters.pooling, None
        if name.endswith((OFFSETS, WEIGHTS)):
            if (table := name.rpartition(":")[0]) not in arrays:
                raise BadLookup(f"input {name} needs an input {table}, with the ids")
            continue
        ids, offsets, weights = arrays[name], arrays.get(name + OFFSETS), arrays.get(name + WEIGHTS)
        if own or offsets is not None or weights is not None or (pooling and ids.ndim == 2):
            bags = lookups.as_bags(name, ids, offsets, own or pooling, weights)
        found[name] = ids, bags
    if pooling and not any(bags for _, bags in found.values()):
        raise BadLookup(f"the request pools, but has no bags; send an input TABLE{OFFSETS}")
    return found


def measure(view: View, tiers: Tiers, query: Query, limit: int) -> tuple[int, int]:
    """The bytes that a reply takes, which may be at most `limit`, and those read to make it."""
    size = work = 0
    for name in query.outputs | query.lookups:
        table, (ids, bags) = view.tables.get(name), query.lookups.get(name, (None, None))
        if table is None:
            vector = None if ids is None else tiers.defaults.vector(name)
            count, itemsize = 0 if ids is None or vector is None else vector.size * ids.size, 4
        elif table.dtype not in _DATATYPES:
            raise BadLookup(f"{name} is of {table.dtype}, which the protocol has no type for")
        else:
            (rows, width), itemsize = table.matrix.shape, table.array_dtype.itemsize
            count = (rows if ids is None else bags.size if bags else ids.size) * width // itemsize
            work += ids.size * width if bags and ids is not None else 0
        size += count * (itemsize if query.outputs.get(name, True) else _JSON_BYTES)
    if size > limit:
        raise TooLarge(
            f"the reply would take {size:,} bytes and the limit is {limit:,}; ask for fewer rows,"
            " or for binary data, or raise --max-reply"
        )
    return size, max(size, work)


def answer(view: View, tiers: Tiers, query: Query, limit: int, most_work: int | None) -> Reply:
    """With `most_work`, it raises `WouldWait` rather than read more bytes than that, or wait."""
    check_steps(view, query.steps)
    work, wait = measure(view, tiers, query, limit)[1], most_work is None
    if most_work is not None and work > most_work:
        raise WouldWait
    tensors: dict[str, tuple[NDArray[Any], str]] = {}
    outputs = query.outputs
    for name, (ids, bags) in query.lookups.items():
        rows, marks = tiers.find(view, name, ids, bags, False, wait)
        tensors[name] = rows, view.tables[name].dtype if name in view.tables else "float32"
        if marks is not None or name + DEFAULTED in outputs:  # Whether asked for or not.
            tensors[name + DEFAULTED] = (
                np.zeros(ids.shape, bool) if marks is None else marks,
                "bool",
            )
            outputs = outputs | {
                name + DEFAULTED: outputs.get(name + DEFAULTED, outputs.get(name, True))
            }
    described, raw = [], []
    for name, binary in outputs.items():
        if name not in tensors and not wait and work > _SMALL_BYTES:
            raise WouldWait
        tensor, dtype = tensors.get(name) or (view.whole(name), view.tables[name].dtype)
        output: dict[str, Any] = {
            "name": name,
            "datatype": _DATATYPES[dtype],
            "shape": tensor.shape,
        }
        if binary:
            output["parameters"] = {"binary_data_size": tensor.nbytes}
            raw.append(tensor.ravel().view(np.uint8).data)
        else:
            output["data"] = _json(name, tensor)
        described.append(output)
    header = {
        "model_name": MODEL,
        "model_version": str(view.step),
        "outputs": described,
        "parameters": {"step": view.step},
    }
    return Reply(_encode(header if query.id is None else header | {"id": query.id}), raw)


def _json(name: str, tensor: NDArray[Any]) -> msgspec.Raw:
    if tensor.dtype.kind not in "iub":
        tensor = tensor.astype(np.float64)
        if not np.isfinite(tensor).all():
            raise BadLookup(f"{name} holds NaN or infinity, which JSON cannot; ask for binary data")
    flat = tensor.ravel()
    starts = range(0, len(flat), _JSON_NUMBERS)
    parts = (_encode(flat[start : start + _JSON_NUMBERS].tolist())[1:-1] for start in starts)
    return msgspec.Raw(b"[%b]" % b",".join(parts))
