"""Messages, and the marks that name a message's entity and version."""

from dataclasses import dataclass
from enum import Enum
from functools import cache
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin
from uuid import UUID

from pydantic import BaseModel, ConfigDict

from msgflow.core.errors import ConfigError


@dataclass(frozen=True)
class Key:
    """Marks the field that says which entity a message is about: `Annotated[str, Key("order")]`."""

    entity: str

    def __post_init__(self) -> None:
        if not (isinstance(self.entity, str) and self.entity and self.entity.isprintable()) or ":" in self.entity:
            raise ConfigError(f'Key({self.entity!r}) needs the name of an entity without a colon, as in Key("order").')


@dataclass(frozen=True)
class Version:
    """Marks the field that holds the entity's version: `Annotated[int, Version()]`."""


class Message(BaseModel):
    """A frozen pydantic model. Its wire type is the class name, or `class Paid(Message, name="order.paid")`."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")
    __wire_type__: ClassVar[str] = ""

    def __init_subclass__(cls, *, name: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if name is not None and not (isinstance(name, str) and 0 < len(name) <= 256 and name.isprintable()):
            raise ConfigError(f"The name of {cls.__name__} must be 1 to 256 printable characters, not {name!r}.")
        cls.__wire_type__ = name or cls.__name__

    @classmethod
    def __pydantic_on_complete__(cls) -> None:
        if cls.__wire_type__:
            shape_of(cls)


@dataclass(frozen=True)
class Shape:
    """Where a model keeps its key and its version."""

    entity: str | None = None
    key_field: str | None = None
    version_field: str | None = None

    def key(self, message: object) -> str | None:
        return entity_key(self.entity, getattr(message, self.key_field)) if self.entity and self.key_field else None

    def version(self, message: object) -> int | None:
        return int(getattr(message, self.version_field)) if self.version_field else None


def entity_key(entity: str, key: object) -> str:
    return f"{entity}:{key.value if isinstance(key, Enum) else key}"


@cache
def shape_of(model: object) -> Shape:
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        return Shape()
    key_field, key = _marked(model, Key, (str, int, UUID))
    version_field, _ = _marked(model, Version, (int,))
    return Shape(key and key.entity, key_field, version_field)


def _marked(model: type[BaseModel], mark: type, allowed: tuple[type, ...]) -> tuple[str | None, Any]:
    fields = model.model_fields
    found = [(name, m) for name, field in fields.items() for m in field.metadata if m is mark or isinstance(m, mark)]
    if not found:
        return None, None
    name, value = found[0]
    where = f"{model.__name__}.{name}"
    if len(found) > 1:
        raise ConfigError(f"{model.__name__} has {len(found)} fields marked {mark.__name__}. Keep one.")
    if value is mark:
        raise ConfigError(f'{where} is marked with the class {mark.__name__}. Call it: Key("order") or Version().')
    if not _is_one_of(fields[name].annotation, allowed):
        kinds = " or ".join(kind.__name__ for kind in allowed)
        raise ConfigError(f"{where} is marked {mark.__name__}, so it must be {kinds}, and never None.")
    return name, value


def _is_one_of(annotation: Any, allowed: tuple[type, ...]) -> bool:
    if alias := getattr(annotation, "__supertype__", None) or getattr(annotation, "__value__", None):
        return _is_one_of(alias, allowed)
    if get_origin(annotation) is Literal:
        return all(isinstance(value, allowed) for value in get_args(annotation))
    return all(isinstance(m, type) and issubclass(m, allowed) for m in members(annotation))


def members(annotation: Any) -> tuple[Any, ...]:
    """The alternatives of a union, or else the annotation alone."""
    annotation = getattr(annotation, "__value__", annotation)
    if get_origin(annotation) in (Union, UnionType):
        return tuple(member for argument in get_args(annotation) for member in members(argument))
    return members(get_args(annotation)[0]) if get_origin(annotation) is Annotated else (annotation,)
