"""What a client is told when its stream fails. No I/O."""

import re

from proxy_core.api.route import StreamSoFar
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange, printable

_IPV4 = r"\d{1,3}(?:\.\d{1,3}){3}"
_HOST = rf"\[[\w:.%]++\]|{_IPV4}|[\d.-]*+[A-Za-z][\w.-]*+"
# An endpoint's label is its role and its address. A system's own message may have a bare IP.
_ADDRESS = re.compile(
    r"(?<![\w.-])(?:(prefill|decode|rank) )?"
    rf"(?:(?:https?://)?(?:{_HOST}):\d{{2,5}}(?:/\d+)?|{_IPV4})(?!\w)"
)
_BY_ROLE = {"prefill": "a prefiller", "decode": "a decoder", "rank": "a rank", None: "[address]"}


def last_events(exchange: Exchange, error: ProxyError, sent: StreamSoFar) -> bytes:
    """The message has the request's id, under which the log has the addresses that it omits."""
    message = f"{without_addresses(str(error))} (request id {printable(exchange.public_id)})"
    public = ProxyError(error.status, message, error.param)
    return exchange.route.failure_events(public, exchange.body, sent)


def without_addresses(message: str) -> str:
    return _ADDRESS.sub(lambda found: _BY_ROLE[found[1]], message)
