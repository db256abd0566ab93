"""An entity's stored model."""

from typing import Generic, TypeVar

from pydantic import BaseModel

Model = TypeVar("Model", bound=BaseModel)


class State(Generic[Model]):
    """The stored model of the message's entity. Assign or mutate `value` to save it, or set None to delete it."""

    __slots__ = ("value",)

    def __init__(self, value: Model | None = None) -> None:
        self.value = value

    def setdefault(self, model: Model) -> Model:
        """The stored model, which becomes `model` if there is none."""
        if self.value is None:
            self.value = model
        return self.value

    def __repr__(self) -> str:
        return f"State({self.value!r})"
