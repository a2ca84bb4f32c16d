"""Who may send a request, and how much of our memory requests may take. No I/O."""

import hashlib
import hmac
import secrets
from collections.abc import Mapping

from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.client_keys import NO_KEY, KeyUse, KeyUses
from proxy_core.exchange.holdings import Holder, Holdings
from proxy_core.exchange.standing import Standing, Standings
from proxy_core.http.messages import Headers, header

# With this, the time that a look-up by digest takes says nothing about any key.
_PEPPER = secrets.token_bytes(32)


class BodyMemory:
    """One body's share of the budget. That of a tenant's request is released with its holder."""

    def __init__(self, admission: "Admission", holder: Holder | None = None) -> None:
        self._admission, self._holder = admission, holder
        self.size = 0

    def expect(self, size: int) -> None:
        """Raise unless a body of this size could fit. No one gives way for a mere promise."""
        admission, holder = self._admission, self._holder
        limit, holdings = admission.limit_for(size), admission.holdings
        if not (
            holdings.has_room(holder.standing, size, limit)
            if holder
            else holdings.total + size <= limit
        ):
            raise admission.full()

    def grow(self, size: int) -> None:
        admission, holder = self._admission, self._holder
        limit = admission.limit_for(self.size + size)
        if holder and holder.take(admission.holdings, size, limit):
            holder.standing.note_bytes(size)
            self.size += size
        elif not holder and admission.holdings.total + size <= limit:
            self.add(size)
        else:
            raise admission.full()

    def add(self, size: int) -> None:
        self.size += size
        self._admission.unshared += size

    def release(self, *_: object) -> None:
        if self._holder:
            self._holder.release()
        else:
            self._admission.unshared -= self.size
        self.size = 0


class Admission:
    """Checks the API key, and keeps request bodies within a budget of memory."""

    def __init__(
        self,
        max_body: int,
        max_buffered: int,
        request_timeout: float,
        tenants_by_key: Mapping[str, str] | None = None,
    ) -> None:
        self.keys, self.standings = KeyUses(), Standings()
        self.holdings = Holdings(self.full)  # the bodies of tenants' requests
        self.unshared = 0  # the bytes of all other bodies
        # If so, we refuse no request merely because we are starting or draining.
        self.is_behind_balancer = False
        self.configure(max_body, max_buffered, request_timeout, tenants_by_key)

    def note_balancer(self) -> None:
        self.is_behind_balancer = True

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
        self.max_body = max_body
        self._max_buffered = max_buffered
        uses = self.keys.configure(tenants_by_key or {})
        self._uses = {_digest(key.encode()): use for key, use in uses.items()}

    def keep(self, size: int) -> BodyMemory:
        """Go on counting a body that was admitted, and that outlives its request."""
        memory = BodyMemory(self)
        memory.add(size)
        return memory

    def find_key(self, headers: Headers) -> KeyUse | None:
        for key in _offered(headers):
            if use := self._uses.get(_digest(key)):
                return use
        return None

    def check_key(self, headers: Headers) -> KeyUse:
        """Count a request for its key, which names its tenant."""
        if not self.needs_key:
            return NO_KEY
        if use := self.find_key(headers):
            return use.note_request()
        raise ProxyError(401, "the API key is missing or wrong: send Authorization: Bearer KEY")

    def standing_of(self, headers: Headers) -> Standing:
        """Call this only if there are tenants."""
        use = self.find_key(headers)
        return self.standings.by_tenant[use.tenant] if use else self.standings.strangers

    @property
    def buffered(self) -> int:
        return self.unshared + self.holdings.total

    def limit_for(self, size: int) -> int:
        """Return the bytes that the unshared bodies leave. Raises if one this large never fits."""
        if size > self.max_body:
            raise ProxyError(413, f"the request body is over the limit of {self.max_body} bytes")
        return self._max_buffered - self.unshared

    def full(self) -> ProxyError:
        message = f"open requests fill the {self._max_buffered} bytes that bodies may take"
        return ProxyError(429, message, cause=Cause.UNSENT)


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
