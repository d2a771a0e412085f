"""Tells which format a path holds, and under which names its contents go."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch

from deltadeck.convert import dcp_keys, safetensors_reader, torch_reader
from deltadeck.convert.foreign import Foreign
from deltadeck.convert.stream import visible
from deltadeck.errors import ConfigError, DeltaDeckError, StateError

_MODEL = "model"
_INDEX = ".safetensors.index.json"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A damaged file makes torch's readers fail with errors of any kind."""
    try:
        yield
    except DeltaDeckError:
        raise
    except Exception as error:
        raise StateError(f"cannot import {path}: {error or type(error).__name__}") from error


def open_foreign(path: Path) -> Foreign:
    if not path.exists():
        raise ConfigError(f"{path} does not exist; give a local file or folder")
    if (path / ".metadata").exists():
        from deltadeck.convert import dcp_reader  # Importing DCP takes a second.

        return dcp_reader.read(path)
    if path.is_dir():
        if files := _safetensors_in(path):
            return safetensors_reader.read(files)
    else:
        with path.open("rb") as file:
            start = file.read(9)
        if start[8:] == b"{":
            return safetensors_reader.read([path])
        # An archive, a pickle, or torch's magic number in the two oldest protocols.
        if start.startswith((b"PK", b"\x80", b"L1195470")):
            return torch_reader.read(path)
    raise ConfigError(f"{path} is not a DCP folder, safetensors or a torch.save file")


def _safetensors_in(folder: Path) -> list[Path]:
    """Return a folder's files, by its index if it has one, so that a missing file is noticed."""
    listed = {
        folder / Path(name).name
        for index in folder.glob(f"*{_INDEX}")
        for name in msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values()
    }
    return sorted(listed or folder.glob("*.safetensors"))


def name_state(foreign: Foreign, name: str | None) -> dict[str, Any]:
    """Return the contents as `{name: state}`, which is how a `Checkpointer` will ask for them."""
    value = foreign.value
    if foreign.named and name:
        names = ", ".join(visible(value))
        raise ConfigError(f"this export has its own names ({names}); drop --name")
    if name or not isinstance(value, Mapping):
        return _wrapped(foreign, name or _MODEL)
    if not value:
        raise StateError("there is nothing in it to import")
    if not foreign.named and all(isinstance(item, torch.Tensor) for item in value.values()):
        if all(str(key).startswith(f"{_MODEL}.") for key in value):
            return {_MODEL: {key.removeprefix(f"{_MODEL}."): item for key, item in value.items()}}
        return _wrapped(foreign, _MODEL)
    if not all(isinstance(key, str) for key in value):
        raise ConfigError("its keys are not all strings; give it a name with --name")
    notes = {
        key + dcp_keys.NOTE: dcp_keys.Note(wrapped=False, parameters={key: names})
        for key, names in (foreign.parameters or {}).items()
    }
    return {**value, **notes}


def _wrapped(foreign: Foreign, name: str) -> dict[str, Any]:
    state = {name: foreign.value}
    if foreign.parameters is not None:
        state[name + dcp_keys.NOTE] = dcp_keys.Note(wrapped=True, parameters=foreign.parameters)
    return state
