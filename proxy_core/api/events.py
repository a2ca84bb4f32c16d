"""Telling errors, openings and ends apart in a stream of any route. No I/O."""

import re
from enum import Enum
from typing import Any

import msgspec

from proxy_core.api import ROUTES
from proxy_core.api.choices import DONE
from proxy_core.http.events import DATA_FIELD, NAME_FIELD, Event, each_event

_ERROR_NAMES = {name for route in ROUTES.values() for name in route.error_events}
_OPENING_NAMES = {name for route in ROUTES.values() for name in route.opening_events}
_NAMES_AFTER_A_TOKEN = {name for route in ROUTES.values() for name in route.events_after_a_token}
_LAST_NAMES = [re.escape(name) for route in ROUTES.values() for name in route.last_events]

DONE_LINE = re.compile(rb"%b ?%b" % (DATA_FIELD.pattern, re.escape(DONE)))
_NAMED_END = re.compile(rb"%b(?:%b)[\r\n]" % (NAME_FIELD.pattern, b"|".join(_LAST_NAMES)))


class Ending(Enum):
    """How an engine ended its stream. The value is for the log."""

    DONE = "stream"
    ERROR = "stream that ended in an error event"


class _Choice(msgspec.Struct):
    delta: dict[str, Any] = {}
    finish_reason: Any = None


class _Chunk(msgspec.Struct):
    error: Any = None
    object: Any = None
    choices: list[_Choice] = []


_CHUNK = msgspec.json.Decoder(_Chunk)


def is_error(event: Event) -> bool:
    if event.name:
        return event.name in _ERROR_NAMES
    chunk = _chunk_with(b'"error"', event)
    return bool(chunk.error) or chunk.object == "error"


def find_error(events: bytes) -> Event | None:
    # An unnamed error has the key "error", which is among the names too.
    for name in _ERROR_NAMES:
        if name in events:
            return next(filter(is_error, each_event(events)), None)
    return None


def has_output(events: bytes) -> bool:
    """False for comments, and for the events with which a reply opens even if it is to fail."""
    return not all(map(_is_opening, each_event(events)))


def follows_a_token(opening: bytes) -> bool:
    """Say whether these opening events prove that vLLM has generated a token."""
    return any(not one.name or one.name in _NAMES_AFTER_A_TOKEN for one in each_event(opening))


def has_end(events: bytes) -> bool:
    return bool(DONE_LINE.search(events) or _NAMED_END.search(events))


def _is_opening(event: Event) -> bool:
    if event.name:
        return event.name in _OPENING_NAMES
    choices = _chunk_with(b'"role"', event).choices
    return bool(choices) and all(
        [key for key, value in choice.delta.items() if value] == ["role"]
        and not choice.finish_reason
        for choice in choices
    )


def _chunk_with(key: bytes, event: Event) -> _Chunk:
    """Parse the payload only if it can have the key."""
    try:
        return _CHUNK.decode(event.payload) if key in event.payload else _Chunk()
    except (ValueError, RecursionError):
        return _Chunk()
