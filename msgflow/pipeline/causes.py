"""Exceptions as text that is safe to store, send and log."""

import traceback
from dataclasses import dataclass

from pydantic import ValidationError

from msgflow.core.text import printable, shorten

MAX_ERROR, MAX_TRACEBACK, MAX_LINKS = 1000, 4000, 3


@dataclass(frozen=True, slots=True)
class Cause:
    reason: str
    error: str
    traceback: str = ""


def describe(error: BaseException) -> str:
    if isinstance(error, ValidationError):
        # Its own text quotes the input, which is a message body.
        problems = error.errors(include_input=False)[:10]
        text = "; ".join(f"{'.'.join(map(str, p['loc'])) or error.title}: {p['msg']}" for p in problems)
    elif isinstance(error, BaseExceptionGroup):
        text = "; ".join(map(describe, error.exceptions[:10]))
    else:
        try:
            text = str(error)
        except Exception:
            text = "(its text cannot be read)"
    name = type(error).__name__
    return shorten(printable(f"{name}: {text[:MAX_ERROR]}" if text else name), MAX_ERROR)


def trace(error: BaseException) -> str:
    """The end of the traceback, after those of the exceptions that led to it."""
    parts: list[str] = []
    link: BaseException | None = error
    while link is not None and len(parts) < MAX_LINKS:
        frames = "".join(traceback.format_tb(link.__traceback__, limit=-20))
        parts.insert(0, f"Traceback (most recent call last):\n{frames}{describe(link)}")
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return printable("\n\nThat led to:\n".join(parts), keep="\n")[-MAX_TRACEBACK:]
