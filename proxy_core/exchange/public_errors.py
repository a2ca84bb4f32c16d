"""What a client is told of a failure. The engines' addresses are for the log alone. No I/O."""

import re
from typing import Any

import msgspec

from proxy_core.api.route import StreamSoFar
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange, printable
from proxy_core.http.messages import Reply

_IPV4 = r"\d{1,3}(?:\.\d{1,3}){3}"
_HOST = rf"\[[\w:.%]++\]|{_IPV4}|[\d.-]*+[A-Za-z][\w.-]*+"
# An endpoint's label is its role and its address. A system's own message may have a bare IP.
_ADDRESS = re.compile(
    r"(?<![\w.-])(?:(prefill|decode|rank) )?"
    rf"(?:(?:https?://)?(?:{_HOST}):\d{{2,5}}(?:/[\w.~:@/-]*\w)?|{_IPV4})(?!\w)"
)
# These have no port: the name that a certificate lacks, and IPv6 in a system's own message.
_QUOTED_HOST = re.compile(r"(?<=not valid for ')[^']++|(?<=\(')[\da-f]*+:[\da-f]*+:[\w:.%]++")
_LONGEST_BODY_READ = 2**20
_BY_ROLE = {"prefill": "a prefiller", "decode": "a decoder", "rank": "a rank", None: "[address]"}


def last_events(exchange: Exchange, error: ProxyError, sent: StreamSoFar) -> bytes:
    """The message has the request's id, under which the log has the addresses that it omits."""
    message = f"{without_addresses(str(error))} (request id {printable(exchange.public_id)})"
    public = ProxyError(error.status, message, error.param)
    return exchange.route.failure_events(public, exchange.body, sent)


def public_error(error: ProxyError) -> ProxyError:
    # An error about a field quotes the client, and a model's name can look like an address.
    if error.param and error.status < 500:
        return error
    return ProxyError(error.status, without_addresses(str(error)), error.param, error.cause)


def public_reply(reply: Reply) -> Reply:
    """An engine's own server error may name its peers."""
    if reply.head.status < 500:
        return reply
    body = reply.body[:_LONGEST_BODY_READ]
    try:
        clean = _clean(said := msgspec.json.decode(body))
        return reply if clean == said else Reply(reply.head, msgspec.json.encode(clean))
    except (ValueError, RecursionError):
        return Reply(reply.head, without_addresses(body.decode("latin-1")).encode("latin-1"))


def without_addresses(message: str) -> str:
    message = _QUOTED_HOST.sub(_BY_ROLE[None], message)
    message = _ADDRESS.sub(lambda found: _BY_ROLE[found[1]], message)
    return message.replace(f"{_BY_ROLE[None]} is ", "one is ")


def _clean(value: Any) -> Any:
    if isinstance(value, dict):
        return {without_addresses(name): _clean(one) for name, one in value.items()}
    if isinstance(value, list):
        return [_clean(one) for one in value]
    return without_addresses(value) if isinstance(value, str) else value
