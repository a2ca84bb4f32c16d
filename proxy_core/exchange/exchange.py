"""What a client sent. No I/O."""

import os

import msgspec

from proxy_core.api.route import Route
from proxy_core.exchange.client_keys import NO_KEY, KeyUse
from proxy_core.http import messages as http
from proxy_core.http.body import RequestBody
from proxy_core.observe.timeline import Timeline

_LOGGED_ID_BYTES = 200
_WITHOUT_CONTROLS = bytes(ord("?") if byte < 32 or byte == 127 else byte for byte in range(256))


class Exchange(msgspec.Struct, frozen=True):
    """One client request. It never changes: code that needs another body makes a copy."""

    route: Route
    target: bytes  # the path and the query
    headers: http.Headers  # those of the client's that engines may see
    control_headers: http.Headers  # those that a front door has sent to a DP proxy
    body: RequestBody
    public_id: bytes  # in the reply and in logs: the client's X-Request-Id, or else `request_id`
    request_id: bytes  # the X-Request-Id that engines get, unless a leg's patch gives another
    key: KeyUse = NO_KEY
    timeline: Timeline = msgspec.field(default_factory=Timeline)

    @classmethod
    def of(
        cls,
        route: Route,
        target: bytes,
        headers: http.Headers,
        body: RequestBody,
        behind_front_door: bool = False,
        key: KeyUse = NO_KEY,
    ) -> "Exchange":
        given = client_request_id(headers)
        # The id joins a request's KV to its decode, so a front door never lets a client choose it.
        request_id = given if given and behind_front_door else new_id()
        control = http.control_headers(headers) if behind_front_door else []
        passed_on = http.header(control, http.PUBLIC_ID).translate(_WITHOUT_CONTROLS)
        public_id = passed_on or given or request_id
        headers = http.for_engine(headers)
        return cls(route, target, headers, control, body, public_id, request_id, key)

    @property
    def tenant(self) -> str:
        return self.key.tenant

    def with_body(self, body: RequestBody) -> "Exchange":
        return self if body is self.body else msgspec.structs.replace(self, body=body)

    def on_route(self, route: Route, body: RequestBody) -> "Exchange":
        return msgspec.structs.replace(self, route=route, target=route.path.encode(), body=body)

    def with_headers(self, headers: http.Headers) -> "Exchange":
        return msgspec.structs.replace(self, headers=headers)

    def with_new_id(self) -> "Exchange":
        """Engines get another id, and the client still gets the same."""
        return msgspec.structs.replace(self, request_id=new_id())

    def aside(self) -> "Exchange":
        """Return a copy with a new id, whose legs stay out of this request's log line."""
        return msgspec.structs.replace(self, request_id=new_id(), timeline=Timeline())


def client_request_id(headers: http.Headers) -> bytes:
    """The id goes into our reply's headers, so control characters are replaced."""
    return http.header(headers, http.REQUEST_ID).translate(_WITHOUT_CONTROLS)


def id_headers(public_id: bytes) -> http.Headers:
    """OpenAI's SDKs read the first, and Anthropic's the second."""
    return [(http.REQUEST_ID, public_id), (b"request-id", public_id)]


def new_id() -> bytes:
    return os.urandom(16).hex().encode()


def printable(text: bytes) -> str:
    return repr(text[:_LOGGED_ID_BYTES])[2:-1]
