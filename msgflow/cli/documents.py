"""Splits a file of JSON or JSON Lines into message bodies."""

import json
import re
from collections.abc import Iterator
from typing import NoReturn

from msgflow.core.errors import PublishError

_SPACE = re.compile(r"\s*")
_STRING_OR_SPACE = re.compile(r'("(?:[^"\\]++|\\.)*+")|\s+')


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_int=str, parse_float=str)


def bodies_in(data: bytes) -> Iterator[tuple[int, str]]:
    """Each object, alone or in an array, with its line. Only spacing is dropped, so numbers keep every digit."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PublishError(f"Line {line} is not UTF-8, so nothing was sent. Save the file as UTF-8.") from None
    line, counted = 1, 0
    for start, end in _objects(text):
        line, counted = line + text.count("\n", counted, start), start
        yield line, _STRING_OR_SPACE.sub(r"\1", text[start:end])


def _objects(text: str) -> Iterator[tuple[int, int]]:
    def skip(at: int) -> int:
        space = _SPACE.match(text, at)
        return space.end() if space else at

    at = skip(0)
    while at < len(text):
        if text[at] != "[":
            yield at, (end := _end_of_object(text, at))
            at = skip(end)
            continue
        at = skip(at + 1)
        while not text.startswith("]", at):
            yield at, (end := _end_of_object(text, at))
            at = skip(end)
            if not text.startswith((",", "]"), at):
                _fail(text, at, "a comma or ] is missing")
            at = skip(at + 1) if text[at] == "," else at
        at = skip(at + 1)


def _end_of_object(text: str, start: int) -> int:
    if not text.startswith("{", start):
        _fail(text, start, "a message is an object, which starts with {")
    try:
        return _DECODER.raw_decode(text, start)[1]
    except json.JSONDecodeError as error:
        _fail(text, start, f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}")
    except RecursionError:
        _fail(text, start, "it is nested too deeply")
    except ValueError as error:
        _fail(text, start, str(error))


def _fail(text: str, at: int, cause: str) -> NoReturn:
    line = text.count("\n", 0, at) + 1
    raise PublishError(f"Cannot read the JSON on line {line}: {cause}. Correct it; nothing was sent.") from None
