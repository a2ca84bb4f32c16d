"""The ways in which an engine gives a request up with what looks like a normal end. No I/O.

vLLM aborts its open requests when it is told to stop. vllm-ascend evicts one when it runs out of
KV blocks, which every route but responses shows.
"""

import re

from proxy_core.api import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from proxy_core.body import RequestBody
from proxy_core.errors import Cause, ProxyError

_ABORTED = rb'finish_reason": ?"abort"'
_ABORTS = {
    COMPLETIONS: re.compile(_ABORTED),
    CHAT: re.compile(_ABORTED),
    RESPONSES: re.compile(rb'status": ?"cancelled", ?"text"'),
    # With no stop reason: null in a stream, and left out of a whole reply.
    MESSAGES: re.compile(rb'"(?:delta": ?\{"stop_reason": ?null|model":"[^"]*","usage")'),
}
_EVICTION = re.compile(rb'stop_(?:reason|sequence)": ?"recomputed"')


class GivingUp:
    __slots__ = ("_signs",)

    def __init__(self, path: str, body: RequestBody) -> None:
        self._signs = [_ABORTS[path]] if path in _ABORTS else []
        # A client's own stop string may be that very word.
        stops = bytes(body.raw("stop_sequences" if path == MESSAGES else "stop"))
        if path in (COMPLETIONS, CHAT, MESSAGES) and b'"recomputed"' not in stops:
            self._signs.append(_EVICTION)

    def find(self, reply: bytes, peer: str) -> tuple[int, ProxyError] | None:
        """Where the event that gives up starts, and what it means."""
        for sign in self._signs:
            if found := sign.search(reply):
                return _start_of_event(reply, found.start()), _error(peer, sign is _EVICTION)
        return None


def _start_of_event(events: bytes, inside: int) -> int:
    ends = ((events.rfind(end, 0, inside), end) for end in (b"\n\n", b"\n\r\n"))
    return max((at + len(end) for at, end in ends if at >= 0), default=0)


def _error(peer: str, is_eviction: bool) -> ProxyError:
    if is_eviction:
        message = f"{peer} ran out of KV blocks and gave the request up"
        return ProxyError(503, message, cause=Cause.EVICTED)
    return ProxyError(503, f"{peer} aborted the request", cause=Cause.DIED)
