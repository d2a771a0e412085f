"""Field types that carry their own validation into the CRD."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

from deltadeck.units import parse_duration, parse_interval, parse_size


class Model(BaseModel):
    """Unknown fields are ignored: during an upgrade the CRD is newer than the operator."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )


def rules(*pairs: tuple[str, str]) -> dict[str, Any]:
    """CEL rules, each with the message that the API server gives when it does not hold."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": text} for rule, text in pairs]}


def text(pattern: str, message: str, longest: int = 253) -> Any:
    """A string of a given form. A bare `pattern` would answer the user with a regex."""
    return Field(
        max_length=longest, json_schema_extra=rules((f"self.matches(r'{pattern}')", message))
    )


def seconds(duration: str) -> float:
    return parse_duration(duration, "a duration")


def size(quantity: str) -> int:
    return parse_size(quantity, "a size")


def _interval(value: int | str) -> str:
    parse_interval(value)
    return str(value)


_TERMS = r"([0-9]+(\.[0-9]+)?(ms|[smhdw]))+"
_INTERVAL = (
    f"type(self) == int ? self > 0 : self.matches(r'^([0-9]+|{_TERMS})$') && self.matches('[1-9]')",
    'write a number of steps, as 100, or a duration with a unit, as "30s"',
)
_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"

Opaque = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]
Duration = Annotated[
    str, text(f"^{_TERMS}$", 'write a duration with a unit, as "30s" or "1h30m"', 32)
]
Size = Annotated[
    str, text(r"^[1-9][0-9]*(\.[0-9]+)?[MGT]i?$", 'write a size, as "512Mi" or "4Gi"', 16)
]
Name = Annotated[
    str,
    text(
        rf"^{_DNS_LABEL}(\.{_DNS_LABEL})*$", "write a name of lower-case letters, digits and dashes"
    ),
]
Interval = Annotated[
    int | str,
    AfterValidator(_interval),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "maxLength": 32, **rules(_INTERVAL)}),
]
_CPU = (
    r"type(self) == int ? self > 0 : self.matches(r'^[0-9]+(m|\.[0-9]{1,3})?$')",
    'write a number of cores, as 2 or "500m"',
)
Cpu = Annotated[
    int | str, WithJsonSchema({"x-kubernetes-int-or-string": True, "maxLength": 16, **rules(_CPU)})
]
_STEP = (
    "type(self) == int ? self >= 0 : self.matches(r'^[a-zA-Z0-9][-a-zA-Z0-9._]*$')",
    "write a step's number, or a tag",
)
StepOrTag = Annotated[
    int | str,
    WithJsonSchema({"x-kubernetes-int-or-string": True, "maxLength": 128, **rules(_STEP)}),
]
