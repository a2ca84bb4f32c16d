"""Keeping requests away from a decoder's prefix cache once it may hold wrong KV. No I/O.

A decoder that reads KV after its lease caches another prompt's blocks under this prompt. Later
requests with the same prefix would reuse the wrong blocks, and so would this request's own retry.
No route of a production engine empties that cache. But only requests with the same `cache_salt`
share blocks, so giving that decoder a new salt leaves all its old blocks behind.

We cannot know what other front doors have had reason to doubt, or an earlier process on our port.
So even a decoder's first salt is random.
"""

import hashlib
import math
import secrets

from pd_proxy.connectors.base import Connector
from pd_proxy.kv.lease import KvLease
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.http.body import RequestBody
from proxy_core.vllm.requests import CACHE_SALT
from registry.address import Address

_MOST_DECODERS = 8192


class Salt:
    """One decoder's salt. What is cached under it is sound until some KV may be read too late."""

    __slots__ = ("_secret", "_sound_until", "_unread", "is_retired", "is_spoilt")

    def __init__(self, is_secret: bool = True) -> None:
        self.is_retired = False  # it is to be given to no more requests
        self.is_spoilt = False  # an engine has shown that something under it may be wrong
        self._secret = secrets.token_bytes(16) if is_secret else b""
        self._unread: set[KvLease] = set()
        self._sound_until = math.inf  # a lower bound, since a lease is only ever extended

    @property
    def is_secret(self) -> bool:
        return bool(self._secret)

    def for_request(self, body: RequestBody) -> str:
        """Return "" for a decoder that needs no salt. Clients' own salts stay distinct."""
        if not self._secret:
            return ""
        return hashlib.blake2s(body.raw(CACHE_SALT), key=self._secret).hexdigest()

    def expect(self, lease: KvLease, now: float) -> None:
        self._unread.add(lease)
        self._sound_until = min(self._sound_until, lease.expires(now))

    def note_safe(self, lease: KvLease, now: float) -> None:
        """The decoder has read that KV, or never will. This is ignored after the lease."""
        if lease.holds(now):
            self._unread.discard(lease)

    def retire_if_unread(self, lease: KvLease) -> None:
        """The lease has ended. If the decoder may still read its KV, retire this salt."""
        self.is_retired |= lease in self._unread

    def retire(self) -> None:
        self.is_retired = True

    def spoil(self) -> None:
        self.is_spoilt = True

    def is_sound(self, now: float) -> bool:
        if self.is_spoilt:
            return False
        if now >= self._sound_until:
            self._sound_until = min((one.expires(now) for one in self._unread), default=math.inf)
        return now < self._sound_until


class CacheSalts:
    """Each decoder's current salt, by address, since a decoder can rejoin with its cache."""

    def __init__(self) -> None:
        self._salts: dict[Address, Salt] = {}  # the least recently used first

    def of(self, decoder: Endpoint, connector: Connector, now: float) -> Salt:
        # A store finds KV by the salt, so its two legs must have the same.
        if connector.has_store:
            return Salt(is_secret=False)
        needs_secret = connector.can_read_expired_kv
        salt = self._salts.pop(decoder.address, None) or Salt(needs_secret)
        if salt.is_retired or not salt.is_sound(now) or (needs_secret and not salt.is_secret):
            salt = Salt()
            decoder.forget_caches()
        self._salts[decoder.address] = salt
        if len(self._salts) > _MOST_DECODERS:
            del self._salts[next(iter(self._salts))]
        return salt
