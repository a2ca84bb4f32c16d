"""Reading and correcting the `usage` in engines' replies, which each route spells differently.

A decoder counts the KV that it was handed as cached, and so reports nearly every prompt token.
What a client wants to know, and is billed by, is what the prefiller did not have to compute.
"""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import msgspec

from proxy_core.api import MESSAGES, RESPONSES
from proxy_core.http.body import RAW_FIELDS
from proxy_core.http.events import edit_payloads

Usage = dict[str, Any]
Edit = Callable[[Usage], Usage]

_USAGE = msgspec.json.Decoder(Usage)
_ANY_USAGE = re.compile(rb'"usage": ?\{')
# With `continuous_usage_stats` every token has a `usage`, but only the last is worth a parse.
_FINAL_USAGE = re.compile(rb'"c(?:ached_tokens"|hoices": ?\[\])')
_CACHE_READ, _CACHE_WRITE = "cache_read_input_tokens", "cache_creation_input_tokens"


def of_reply(reply: bytes) -> Usage:
    """Empty if the reply has none."""
    try:
        return _USAGE.decode(RAW_FIELDS.decode(reply)["usage"])
    except (ValueError, KeyError, RecursionError):
        return {}


def prompt_tokens(path: str, usage: Usage) -> int:
    if path == MESSAGES:
        return sum(_count(usage, name) or 0 for name in ("input_tokens", _CACHE_READ, _CACHE_WRITE))
    return _count(usage, "input_tokens" if path == RESPONSES else "prompt_tokens") or 0


def cached_tokens(path: str, usage: Usage) -> int | None:
    if path == MESSAGES:
        return _count(usage, _CACHE_READ)
    return _count(_details(path, usage), "cached_tokens")


def with_cached_tokens(path: str, usage: Usage, cached: int | None) -> Usage:
    """`cached` is None if the prefiller did not say. Then a decoder's claim becomes 0."""
    claimed = cached_tokens(path, usage)
    if claimed == cached:
        return usage
    cached = cached or 0
    if path != MESSAGES:
        return usage | {_details_key(path): _details(path, usage) | {"cached_tokens": cached}}
    # Here `input_tokens` leaves out what was read and written, so the three must keep their sum.
    total = prompt_tokens(path, usage)
    cached = min(cached, total)
    written = min(_count(usage, _CACHE_WRITE) or 0, total - cached)
    corrected = usage | {"input_tokens": total - cached - written, _CACHE_READ: cached}
    return corrected | {_CACHE_WRITE: written} if _count(usage, _CACHE_WRITE) else corrected


def edit_reply(reply: bytes, edit: Edit) -> bytes:
    """Every other value keeps its bytes, and so does a reply that we cannot read."""
    with contextlib.suppress(ValueError, KeyError, RecursionError):
        fields = RAW_FIELDS.decode(reply)
        # The events of responses and messages wrap the object that has the usage.
        name = next((name for name in ("response", "message") if name in fields), "usage")
        if name == "usage":
            usage = _USAGE.decode(fields[name])
            if (edited := edit(usage)) != usage:
                return msgspec.json.encode(fields | {name: edited})
        elif (inner := edit_reply(bytes(fields[name]), edit)) != bytes(fields[name]):
            return msgspec.json.encode(fields | {name: msgspec.Raw(inner)})
    return reply


def event_editor(path: str, edit: Edit) -> Callable[[bytes], bytes]:
    has_usage = (_ANY_USAGE if path in (RESPONSES, MESSAGES) else _FINAL_USAGE).search

    def edit_payload(payload: bytes) -> bytes:
        return edit_reply(payload, edit) if has_usage(payload) else payload

    return lambda events: edit_payloads(events, edit_payload) if has_usage(events) else events


def _details_key(path: str) -> str:
    return "input_tokens_details" if path == RESPONSES else "prompt_tokens_details"


def _details(path: str, usage: Usage) -> Usage:
    details = usage.get(_details_key(path))
    return details if isinstance(details, dict) else {}


def _count(counts: Usage, name: str) -> int | None:
    value = counts.get(name)
    return value if isinstance(value, int) else None
