"""How vLLM shows that it gave up a request, in a reply whose status is 200.

vLLM aborts its open requests when it is told to stop, and vllm-ascend evicts one when it runs out
of KV blocks. Both look like a normal end unless one reads the reason.
"""

from enum import Enum

import msgspec

from proxy_core.errors import Cause, ProxyError

_EVICTION = "recomputed"
_STOPS = msgspec.json.Decoder(str | list[msgspec.Raw] | None)
_TEXT = msgspec.json.Decoder(str)


class Abort(Enum):
    """Why an engine gave up a request."""

    ABORTED = 503, "aborted the request", Cause.DIED
    FAILED = 502, "ended the reply in an error", Cause.FAILED
    EVICTED = 503, "ran out of KV blocks and gave the request up", Cause.EVICTED

    def error(self, peer: str) -> ProxyError:
        status, what, cause = self.value
        return ProxyError(status, f"{peer} {what}", cause=cause)


def of_choice(finish_reason: object, stop_reason: object, stops: msgspec.Raw) -> Abort | None:
    """Judge one choice of a completion or a chat. `stops` is the request's `stop`."""
    if finish_reason == "abort":
        return Abort.ABORTED
    return Abort.FAILED if finish_reason == "error" else _eviction(stop_reason, stops)


def of_message(stop_reason: str | None, matched: str | None, stops: msgspec.Raw) -> Abort | None:
    """Judge the end of an Anthropic message. `stops` is the request's `stop_sequences`."""
    return Abort.ABORTED if stop_reason is None else _eviction(matched, stops)


def of_response(status: str | None, is_empty: bool) -> Abort | None:
    """Judge a reply of the Responses API."""
    # Only gpt-oss says "cancelled". For other models an aborted reply is "completed" and empty.
    # A real reply is never empty, because even the end of text is a token.
    is_aborted = status == "cancelled" or (status == "completed" and is_empty)
    return Abort.ABORTED if is_aborted else None


def _eviction(matched: object, stops: msgspec.Raw) -> Abort | None:
    # A client's own stop string may be that very word.
    return Abort.EVICTED if matched == _EVICTION and not _has_stop(stops, _EVICTION) else None


def _has_stop(field: msgspec.Raw, word: str) -> bool:
    try:
        stops = _STOPS.decode(field)
        return stops == word or (isinstance(stops, list) and word in map(_TEXT.decode, stops))
    except (ValueError, RecursionError):
        return False
