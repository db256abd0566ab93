"""The rules that all stores share."""

import re
from collections.abc import Sequence
from datetime import timedelta

from msgflow.core.errors import ConfigError, Conflict, Reject
from msgflow.core.store import Write

REMEMBER = timedelta(days=30)
FORMAT = 1
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def check_storable(writes: Sequence[Write]) -> None:
    """Every store refuses what one of them would, so that a test on any of them shows it."""
    for data in (write.new.data for write in writes if write.new):
        if "\0" in data or (not data.isascii() and _SURROGATE.search(data)):
            raise Reject("A record holds a NUL or half of a surrogate pair, which cannot be stored as text. Escape it.")


def check_format(found: int) -> None:
    if found != FORMAT:
        raise ConfigError(f"The store has a record in format {found}, and this msgflow reads {FORMAT}. Upgrade it.")


def changed() -> Conflict:
    return Conflict("A record in the store changed after it was read.")
