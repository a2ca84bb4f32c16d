"""Who may send a request, and how much of our memory requests may take. No I/O."""

import hashlib
import hmac
import secrets
from collections.abc import Mapping

from proxy_core.errors import Cause, ProxyError
from proxy_core.http.messages import Headers, header

DEFAULT_TENANT = "default"
# With this, the time that a look-up by digest takes says nothing about any key.
_PEPPER = secrets.token_bytes(32)


class BodyMemory:
    """One body's share of the budget."""

    def __init__(self, admission: "Admission") -> None:
        self._admission = admission
        self._size = 0

    def grow(self, size: int) -> None:
        self._admission.check_size(self._size + size, more=size)
        self.add(size)

    def add(self, size: int) -> None:
        self._size += size
        self._admission.buffered += size

    def release(self, *_: object) -> None:
        self._admission.buffered -= self._size
        self._size = 0


class Admission:
    """Checks the API key, and keeps request bodies within a budget of memory."""

    def __init__(
        self,
        max_body: int,
        max_buffered: int,
        request_timeout: float,
        tenants_by_key: Mapping[str, str] | None = None,
    ) -> None:
        self.buffered = 0
        self.configure(max_body, max_buffered, request_timeout, tenants_by_key)

    def configure(
        self,
        max_body: int,
        max_buffered: int,
        request_timeout: float,
        tenants_by_key: Mapping[str, str] | None,
    ) -> None:
        """With None, no key is asked for. With no keys, as when all are revoked, no one gets in."""
        self.needs_key = tenants_by_key is not None
        self.request_timeout = request_timeout
        self._max_body = max_body
        self._max_buffered = max_buffered
        keys = tenants_by_key or {}
        self._tenants = {_digest(key.encode()): name for key, name in keys.items()}

    def keep(self, size: int) -> BodyMemory:
        """Go on counting a body that was admitted, and that outlives its request."""
        memory = BodyMemory(self)
        memory.add(size)
        return memory

    def check_key(self, headers: Headers) -> str:
        """Return the tenant that the request's key names."""
        if not self.needs_key:
            return DEFAULT_TENANT
        for key in _offered(headers):
            if tenant := self._tenants.get(_digest(key)):
                return tenant
        raise ProxyError(401, "the API key is missing or wrong: send Authorization: Bearer KEY")

    def check_size(self, size: int, more: int) -> None:
        """Check a body that will have `size` bytes, of which `more` have not been counted yet."""
        if size > self._max_body:
            raise ProxyError(413, f"the request body is over the limit of {self._max_body} bytes")
        if self.buffered + more > self._max_buffered:
            message = f"open requests fill the {self._max_buffered} bytes that bodies may take"
            raise ProxyError(429, message, cause=Cause.UNSENT)


def has_key(headers: Headers, key: str) -> bool:
    # Digests are compared, so that not even the key's length shows in the time taken.
    wanted = _digest(key.encode())
    return sum(hmac.compare_digest(_digest(one), wanted) for one in _offered(headers)) > 0


def _offered(headers: Headers) -> tuple[bytes, bytes]:
    scheme, _, bearer = header(headers, b"authorization").partition(b" ")
    # Anthropic's clients use a header of their own.
    return bearer.strip() if scheme.lower() == b"bearer" else b"", header(headers, b"x-api-key")


def _digest(key: bytes) -> bytes:
    return hashlib.blake2s(key, key=_PEPPER).digest()
