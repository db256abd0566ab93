"""State between its stored JSON and the user's model."""

import json
from functools import partial
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, ValidationError
from pydantic_core import to_json

from msgflow.core.errors import ConfigError
from msgflow.core.spec import AppSpec
from msgflow.core.state import Model
from msgflow.pipeline.records import Addresses, Line, decode


def load_state(app: AppSpec, model: type[Model], key: str) -> Model | None:
    if app.store is None:
        raise ConfigError(f"The app {app.name!r} has no store, so it has no State. Pass App(..., store=...).")
    [record] = app.store.get([Addresses(app.name).entity(key)])
    return None if record is None else restore(model, decode(Line, record).state)


def restore(model: type[Model], stored: Any) -> Model | None:
    if stored is None:
        return None
    read = partial(model.model_validate_json, to_json(stored), by_alias=False, by_name=True)
    try:
        return read()
    except ValidationError as error:
        if all(problem["type"] != "extra_forbidden" for problem in error.errors()):
            raise
    return read(extra="ignore")  # A newer deployment has added a field.


def dump(model: type[BaseModel], value: object, stored: Any) -> Any:
    """What to store for `value`, keeping the fields of `stored` that this version of the model does not know."""
    if value is None:
        return None
    if not isinstance(value, model):
        raise TypeError(
            f"State[{model.__name__}].value must be a {model.__name__} or None, not {type(value).__name__}."
        )
    new = _plain(value)
    _refuse_lossy(value.model_dump(round_trip=True, warnings=False), new, model.__name__)
    restore(model, new)  # State that cannot be read back would fail every later message of its entity.
    known = restore(model, stored)
    return new if known is None else _merge(stored, _plain(known), new)


def _refuse_lossy(node: Any, written: Any, path: str) -> None:
    """pydantic writes a secret as stars and infinity as null, and reads both back without complaint."""
    masked = isinstance(node, Secret | SecretStr | SecretBytes) and written == "**********"
    if masked or (isinstance(node, float) and written is None):
        raise ValueError(f"{path} is a secret or is not finite, and JSON would lose it. Give the field a serializer.")
    if isinstance(node, dict) and isinstance(written, dict):
        for (name, child), text in zip(node.items(), written.values(), strict=False):
            _refuse_lossy(child, text, f"{path}.{name}")
    elif isinstance(node, list | tuple) and isinstance(written, list):
        for child, text in zip(node, written, strict=False):
            _refuse_lossy(child, text, path)


def _plain(value: BaseModel) -> Any:
    return json.loads(value.model_dump_json(by_alias=False, round_trip=True, warnings=False))


def _merge(stored: Any, known: Any, new: Any) -> Any:
    """`new`, plus whatever `stored` has beyond `known`, which is `stored` as this code sees it."""
    if stored == known:
        return new
    if isinstance(stored, dict) and isinstance(known, dict) and isinstance(new, dict):
        unknown = {name: value for name, value in stored.items() if name not in known}
        return unknown | {name: _merge(stored.get(name), known.get(name), value) for name, value in new.items()}
    if isinstance(stored, list) and isinstance(known, list) and isinstance(new, list) and len(stored) == len(known):
        # An unchanged item is recognised wherever it has moved. A changed one is taken to have kept its place,
        # unless the list has shrunk or the item that was there has moved.
        places: dict[str, list[int]] = {}
        for index, item in reversed(list(enumerate(known))):
            places.setdefault(json.dumps(item), []).append(index)
        origins = [found.pop() if (found := places.get(json.dumps(item))) else None for item in new]
        free = set(range(len(known))).difference(origins) if len(new) >= len(known) else set()
        origins = [index if origin is None and index in free else origin for index, origin in enumerate(origins)]
        return [
            item if at is None else _merge(stored[at], known[at], item) for at, item in zip(origins, new, strict=True)
        ]
    return new
