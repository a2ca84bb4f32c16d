"""The HTTP values that cross a proxy, and the rules for which headers cross with them."""

import math
from collections.abc import Iterable

import msgspec

from proxy_core.errors import Cause, ProxyError
from registry import clock

Headers = list[tuple[bytes, bytes]]  # names are in lower case
Parts = list[bytes | bytearray | memoryview]  # a body in pieces, to save joining large ones

REQUEST_ID = b"x-request-id"
DP_RANK = b"x-data-parallel-rank"
# Control headers, which a PD proxy sends to a DP proxy. docs/wire.md explains each.
PREFER_RANK = b"x-lockstep-prefer-rank"
REQUIRE_RANK = b"x-lockstep-require-rank"
NO_IDLE = b"x-lockstep-no-idle"
PUBLIC_ID = b"x-lockstep-request-id"
LOAD = b"x-lockstep-load"
TOKENS = b"x-lockstep-tokens"
RESERVED = b"x-lockstep-reserved"
BUILD = b"x-lockstep-build"
PROXY = b"x-lockstep-proxy"  # on a probe, so that a DP proxy says if it would refuse the sender
_CONTROL = frozenset([PREFER_RANK, REQUIRE_RANK, NO_IDLE, LOAD, PUBLIC_ID, RESERVED, BUILD])
# A DP proxy sends these in its replies.
REFUSED = b"x-lockstep-refused"  # the host that it has refused, as it sees it
CAUSE = b"x-lockstep-cause"
HAS_SIGNS = b"x-lockstep-signs"  # on its /health
BUILDS = b"x-lockstep-builds"  # there too, for a front door that gets no heartbeats from it
ENGINES = b"x-lockstep-engines"  # there too: its ranks' family and traits
JSON_CONTENT = (b"content-type", b"application/json")

# These describe one connection, or are written anew by whoever sends the message on.
_PER_HOP = frozenset(
    [
        b"connection",
        b"content-length",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
        REQUEST_ID,
    ]
)
# An engine lets any web page read its replies, and that is for our own operator to decide.
_CORS = {b"access-control-allow-origin", b"access-control-allow-credentials"}
_NOT_FOR_CLIENTS = _PER_HOP | _CORS | {b"date", b"server", b"set-cookie", b"request-id"}
_NOT_FOR_ENGINES = _PER_HOP | {
    b"host",
    b"expect",
    b"content-type",
    # We have to read the reply.
    b"accept-encoding",
    # A client's credentials are not the engines' business.
    *(b"authorization", b"x-api-key", b"api-key", b"apikey", b"cookie", b"cookie2"),
    *(b"x-goog-api-key", b"x-amz-security-token", b"ocp-apim-subscription-key"),
    *(b"x-auth-token", b"x-access-token", b"x-csrf-token", b"x-xsrf-token"),
    *(b"x-forwarded-authorization", b"x-original-authorization"),
    *(b"x-forwarded-access-token", b"x-forwarded-client-cert"),
    # A DP proxy refuses web pages, and the front door has already judged this one.
    *(b"origin", b"referer"),
}
# What browsers, and gateways that log users in, add to their requests.
_LOGIN_PREFIXES = (
    *(b"x-auth-request-", b"x-amzn-oidc-", b"x-goog-iap-", b"x-ms-token-", b"cf-access-"),
    b"sec-fetch-",
)
# These pick a rank or a room, or tell an engine or its sidecar which peer to dial.
_STEERING_PREFIXES = (
    *(b"x-prefiller-", b"x-data-parallel-", b"x-lockstep-"),
    *(b"x-override-", b"x-sgl-", b"x-sglext-"),
)
_PREFIXES_NOT_FOR_ENGINES = _STEERING_PREFIXES + _LOGIN_PREFIXES


class Call(msgspec.Struct, frozen=True):
    """A POST to an engine, ready to be sent."""

    target: bytes
    headers: Headers
    body: Parts
    expires: float = math.inf  # after this, the KV that the body names may have been reused

    def check_fresh(self) -> None:
        if clock.now() > self.expires:
            message = "the KV's lease may have run out before a decoder could be given it"
            raise ProxyError(504, message, cause=Cause.STALE)

    @property
    def body_size(self) -> int:
        return sum(map(len, self.body))


class Head(msgspec.Struct, frozen=True):
    """The status and headers of a reply."""

    status: int
    headers: Headers

    @property
    def is_event_stream(self) -> bool:
        content_type = header(self.headers, b"content-type").lower()
        return self.status == 200 and content_type.startswith(b"text/event-stream")


class Reply(msgspec.Struct, frozen=True):
    """A reply that is not a stream."""

    head: Head
    body: bytes


def header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> bytes:
    for key, value in headers:
        if key == name:
            return value
    return b""


def dp_rank_header(dp_rank: int | None) -> Headers:
    """Pick one of the ranks behind an engine's port. With None, the engine picks."""
    return [] if dp_rank is None else [(DP_RANK, b"%d" % dp_rank)]


def for_engine(headers: Headers) -> Headers:
    names, prefixes = _with_per_hop(_NOT_FOR_ENGINES, headers), _PREFIXES_NOT_FOR_ENGINES
    return [pair for pair in headers if pair[0] not in names and not pair[0].startswith(prefixes)]


def control_headers(headers: Headers) -> Headers:
    return [pair for pair in headers if pair[0] in _CONTROL]


def for_client(headers: Headers) -> Headers:
    names = _with_per_hop(_NOT_FOR_CLIENTS, headers)
    return [pair for pair in headers if pair[0] not in names]


def bearer(api_key: str) -> Headers:
    return [(b"authorization", b"Bearer " + api_key.encode())] if api_key else []


def _with_per_hop(names: frozenset[bytes], headers: Headers) -> frozenset[bytes]:
    """Add the names that the Connection header lists."""
    listed = header(headers, b"connection").lower()
    if not listed or listed in names:
        return names
    return names.union(listed.replace(b",", b" ").split())
