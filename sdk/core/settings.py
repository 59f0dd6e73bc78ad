"""Frozen dataclasses whose annotations are checked when they are built."""

import dataclasses
import functools
import inspect
import math
import typing
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Self, cast

import msgspec
import numpy as np
from msgspec import Meta

from forkpoint.core.errors import ConfigError, unknown_name_error

NonNegative = Annotated[float, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Mass = Annotated[float, Meta(gt=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Natural = Annotated[int, Meta(ge=0)]
Count = Annotated[int, Meta(ge=1)]
Text = Annotated[str, Meta(min_length=1)]


class Settings:
    """Mixin for a dataclass: a field of the wrong type or out of range raises `ConfigError`."""

    plain_text: ClassVar[Collection[str]] = ()
    """The settings whose text is never a path, pattern or code. An HTTP request may set no other to text."""

    example: ClassVar[Mapping[str, Any]] = {}
    """Settings to try it with, if it cannot do without."""

    def __post_init__(self) -> None:
        for name, (annotation, default) in _checked_fields(cast(Any, type(self))).items():
            value = getattr(self, name)
            if value is not default:
                object.__setattr__(self, name, checked(f"{self.title()}: {name}", value, annotation))

    @classmethod
    def title(cls) -> str:
        """What errors call this class."""
        return str(getattr(cls, "name", "") or cls.__name__)

    @classmethod
    def fields(cls) -> dict[str, dataclasses.Field[Any]]:
        if not dataclasses.is_dataclass(cls):
            return {}
        return {field.name: field for field in dataclasses.fields(cls) if field.init}

    def changed(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        values = {name: (getattr(self, name), field) for name, field in self.fields().items()}
        return {name: value for name, (value, field) in values.items() if value != _default(field)}

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Build from a user's mapping, naming any key that is unknown or missing."""
        fields = cls.fields()
        if values.keys() - fields.keys() and "__dataclass_fields__" not in vars(cls):
            raise ConfigError(
                f"{cls.title()} takes no settings, since it is not a dataclass. Add @dataclass."
            )
        for name in values:
            if name not in fields:
                raise unknown_name_error(f"{cls.title()} setting", name, fields)
        for name, field in fields.items():
            if name not in values and field.default is field.default_factory is dataclasses.MISSING:
                raise ConfigError(f"{cls.title()} needs the setting {name!r}.")
        return cls(**values)


def checked(what: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type, or a `ConfigError` about `what`."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        raise ConfigError(f"{what} must be a finite number, not {value}.")
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        # A mapping may hold headers, and so a key. So may text that was meant to be one.
        is_safe = isinstance(value, float | int | str | None) and typing.get_origin(annotation) is not dict
        shown = f" = {value!r:.80}" if is_safe else ""
        choices = ", ".join(map(repr, _choices(annotation)))
        reason = f"Choose from: {choices}" if choices else error
        raise ConfigError(f"{what}{shown} is not allowed. {reason}.") from None


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _choices(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in _choices(inner)]


@functools.cache
def _checked_fields(cls: type[Settings]) -> dict[str, tuple[Any, Any]]:
    """The annotation and the default of each field that holds plain data."""
    for name in cls.fields():
        if any(
            inspect.isroutine(vars(base).get(name))
            for base in cls.__mro__[1:]
            if name not in vars(base).get("__annotations__", ())
        ):
            raise ConfigError(f"{cls.__name__}'s field {name!r} hides the method of that name. Rename it.")
    try:
        annotations = typing.get_type_hints(cls, include_extras=True)
    except NameError:  # a user's class may name types that only a type checker imports
        annotations = {name: field.type for name, field in cls.fields().items()}
    return {
        name: (annotations[name], field.default)
        for name, field in cls.fields().items()
        if _is_data(annotations[name])
    }


def _is_data(annotation: Any) -> bool:
    """Whether the type is plain data that can be checked. Callables and other objects are not checked."""
    if isinstance(annotation, str):
        return False
    try:
        msgspec.json.schema(annotation)
    except (TypeError, NameError):
        return False
    return True
