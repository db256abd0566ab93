"""What a handler does about versions that arrive out of order."""

from typing import Literal

from msgflow.core import options
from msgflow.core.time import Duration


class Latest:
    """Drop what is not newer than the last version of the entity, or of this type for the entity."""

    def __init__(self, *, per: Literal["entity", "type"]) -> None:
        options.choice("per", per, "entity", "type")
        self.per = per


class Sequential:
    """Run every version in turn, holding those that come early. `start=None` adopts the first version seen."""

    def __init__(self, *, start: int | None = 1, gap_timeout: Duration = 3600) -> None:
        self.start = None if start is None else options.whole("start", start, least=0)
        self.gap_timeout = options.duration("gap_timeout", gap_timeout, positive=True)
