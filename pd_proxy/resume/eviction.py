"""vllm-ascend's way of giving a request up, which looks like a normal end. No I/O."""

import re

from proxy_core.api import CHAT, COMPLETIONS
from proxy_core.body import RequestBody
from proxy_core.errors import Cause, ProxyError

WORD = b'"recomputed"'
_STOP_REASON = re.compile(rb'"stop_reason": ?' + WORD)


def can_happen(path: str, body: RequestBody) -> bool:
    # The other routes drop the reason, and a client's own stop string may be that very word.
    return path in (COMPLETIONS, CHAT) and WORD not in bytes(body.raw("stop"))


def find(reply: bytes) -> int:
    found = _STOP_REASON.search(reply)
    return found.start() if found else -1


def error(peer: str) -> ProxyError:
    return ProxyError(
        503, f"{peer} ran out of KV blocks and gave the request up", cause=Cause.EVICTED
    )
