"""Enums, named tuples and dataclasses: values whose classes are the program's own.

A checkpoint holds the name of such a class, and plain data. The name is matched against classes
that the process has defined already, so nothing is imported, and the value is put together without
calling its class.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from enum import Enum, Flag
from types import MemberDescriptorType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from deltadeck.errors import StateError
from deltadeck.log import log

_seen: WeakValueDictionary[tuple[str, str], type] = WeakValueDictionary()
"""The classes met lately. One that is defined inside a function cannot be reached by its name."""
_missed: set[tuple[str, str]] = set()


def split(value: Any) -> tuple[str, tuple[str, str], Any] | None:
    """A value's kind, the name of its class, and its content. None if it is of no such kind."""
    cls = type(value)
    for kind, family in FAMILIES.items():
        if family.includes(cls) and (content := family.content(value)) is not None:
            name = _name(cls)
            _seen[name] = cls
            return kind, name, content
    return None


def make(kind: str, module: str, qualname: str, content: Any, stand_ins: bool) -> Any:
    """Put a value together. With `stand_ins`, one whose class is unknown comes as plain data."""
    family, name = FAMILIES[kind], (str.__str__(module), str.__str__(qualname))
    cls = next(filter(family.includes, _candidates(name, search=not stand_ins)), None)
    if cls is not None:
        _seen[name] = cls
        return family.make(cls, dict.copy(content))
    cause = f"the checkpoint holds the {kind} {module}.{qualname}, which is not defined here"
    if not stand_ins:
        raise StateError(f"{cause}; import or define it before the restore")
    if name not in _missed:
        _missed.add(name)
        log.warning("%s, so it comes as plain data", cause)
    return family.stand_in(dict.copy(content))


def _name(cls: type) -> tuple[str, str]:
    # A process that was spawned knows the main program under another name.
    module = type.__getattribute__(cls, "__module__")
    return "__main__" if module == "__mp_main__" else module, cls.__qualname__


def _candidates(name: tuple[str, str], search: bool) -> Iterator[type]:
    """The classes of this name, the likeliest first."""
    found: Any = sys.modules.get(name[0])
    for part in name[1].split("."):
        found = inspect.getattr_static(found, part, None)
    if issubclass(type(found), type):
        yield found
    if cls := _seen.get(name):
        yield cls
    pending, visited = [object] * (search or name not in _missed), set()
    while pending:
        cls = pending.pop()  # The newest comes first.
        if id(cls) not in visited:
            visited.add(id(cls))
            if type.__getattribute__(cls, "__qualname__") == name[1] and _name(cls) == name:
                yield cls
            pending += type.__subclasses__(cls)


def _changed(cls: type, stored: object, now: object) -> StateError:
    return StateError(
        f"{cls.__qualname__} was saved with {stored}, but now has {now}; define it as it was"
    )


def _enum_content(member: Enum) -> dict[str, Any]:
    plain = type(member.value) in (int, float, str, bool)
    return {"name": member.name, "value": member.value if plain else member.name}


def _make_enum(cls: Any, content: dict[str, Any]) -> Enum:
    if member := [m for name, m in cls.__members__.items() if name == content["name"]]:
        return member[0]  # type: ignore[no-any-return]
    if issubclass(cls, Flag):  # A combination of members, made by the standard library's code.
        return vars(Flag)["_missing_"].__func__(cls, int.__int__(content["value"]))  # type: ignore[no-any-return]
    raise _changed(cls, f"the member {content['name']}", list(cls.__members__))


def _is_named_tuple(cls: type) -> bool:
    fields = inspect.getattr_static(cls, "_fields", None) if issubclass(cls, tuple) else None
    return type(fields) is tuple and not hasattr(cls, "__del__") and not hasattr(cls, "n_fields")


def _tuple_content(value: Any) -> dict[str, Any] | None:
    extra = getattr(value, "__dict__", None)
    return None if extra else dict(zip(value._fields, value, strict=True))


def _make_tuple(cls: Any, content: dict[str, Any]) -> Any:
    if set(content) != set(cls._fields):
        raise _changed(cls, f"the fields {list(content)}", list(cls._fields))
    return tuple.__new__(cls, [content[name] for name in cls._fields])


def _is_dataclass(cls: type) -> bool:
    """A class with a finalizer is left out: merely making its instances would run its code."""
    new: object = cls.__new__
    plain = new is object.__new__ and not hasattr(cls, "__del__")
    return dataclasses.is_dataclass(cls) and plain


def _dataclass_content(value: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(value))
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return fields | getattr(value, "__dict__", {})


def _make_dataclass(cls: Any, content: dict[str, Any]) -> Any:
    fields, value = dataclasses.fields(cls), object.__new__(cls)
    for field in fields:
        if field.name not in content and field.default is not dataclasses.MISSING:
            content[field.name] = field.default
    if any(field.init and field.name not in content for field in fields):
        raise _changed(cls, f"the fields {list(content)}", [field.name for field in fields])
    for name, item in content.items():
        # Not by `setattr`, which would run a property's or the class's own code.
        slot = inspect.getattr_static(cls, name, None)
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(value, item)
        elif cls.__dictoffset__:
            object.__getattribute__(value, "__dict__")[name] = item
        else:
            raise _changed(cls, f"the fields {list(content)}", [field.name for field in fields])
    return value


class _Family(NamedTuple):
    includes: Callable[[type], bool]
    content: Callable[[Any], dict[str, Any] | None]
    make: Callable[[Any, dict[str, Any]], Any]
    stand_in: Callable[[dict[str, Any]], Any]


FAMILIES = {
    "enum": _Family(
        lambda cls: issubclass(cls, Enum), _enum_content, _make_enum, lambda c: c["value"]
    ),
    "namedtuple": _Family(
        _is_named_tuple, _tuple_content, _make_tuple, lambda c: tuple(c.values())
    ),
    "dataclass": _Family(_is_dataclass, _dataclass_content, _make_dataclass, dict),
}
