"""Salting decode legs, and retiring a decoder's secret once our KV may have been read too late.

No I/O.
"""

import hashlib
import math
from collections.abc import Callable
from weakref import WeakKeyDictionary

import msgspec

from pd_proxy.connectors.base import Connector
from pd_proxy.kv.decoder_secrets import DecoderSecrets, Secret, new_secret
from pd_proxy.kv.lease import KvLease
from proxy_core.endpoints.endpoint import Endpoint
from registry.address import Address

MOST_DECODERS = 8192


class Salt:
    """Our use of one secret. What is cached under it is sound until KV may be read too late."""

    def __init__(self, secret: Secret, is_stand_in: bool = False) -> None:
        self.secret = secret
        self.is_stand_in = is_stand_in  # for a shared one, under which the decoder's cache is
        self._unread: set[KvLease] = set()
        self._sound_until = math.inf  # a lower bound, since a lease is only ever extended

    @property
    def is_spoilt(self) -> bool:
        return self.secret.is_spoilt

    @property
    def has_unread_kv(self) -> bool:
        return bool(self._unread)

    @property
    def margin(self) -> float:
        """The seconds that must be left of a lease when its KV is offered."""
        return 0

    def for_request(self, own: msgspec.Raw) -> str:
        """Return "" for a decoder that needs no salt. Clients' own salts stay distinct."""
        key = self.secret.key
        return hashlib.blake2s(own, key=key).hexdigest() if key else ""

    def expect(self, lease: KvLease, now: float) -> None:
        self._unread.add(lease)
        self._sound_until = min(self._sound_until, lease.expires(now))

    def note_safe(self, lease: KvLease, now: float) -> None:
        """The decoder has read that KV, or never will. This is ignored after the lease."""
        if lease.holds(now):
            self._unread.discard(lease)

    def retire_if_unread(self, lease: KvLease) -> None:
        """The lease has ended. If the decoder may still read its KV, retire the secret."""
        if lease in self._unread:
            self.retire()

    def retire(self) -> None:
        self.secret.retire()

    def spoil(self) -> None:
        self.secret.spoil()

    def is_sound(self, now: float) -> bool:
        return not (self.secret.is_spoilt or self.has_expired_kv(now))

    def has_expired_kv(self, now: float) -> bool:
        if now >= self._sound_until:
            self._sound_until = self.first_expiry(now)
        return now >= self._sound_until

    def first_expiry(self, now: float) -> float:
        return min((one.expires(now) for one in self._unread), default=math.inf)


class CacheSalts:
    """One serves the whole process, because deployments can share a decoder."""

    def __init__(self, secrets: DecoderSecrets) -> None:
        self._secrets = secrets
        self._salts: dict[Address, Salt] = {}  # the least recently used first
        self._shared_salt_of: Callable[[str, float], Salt | None] | None = None
        self._last_shared: WeakKeyDictionary[Endpoint, Salt] = WeakKeyDictionary()

    def share(self, shared_salt_of: Callable[[str, float], Salt | None]) -> None:
        """From now on, our own secrets stand in only where that function returns None."""
        self._shared_salt_of = shared_salt_of

    def of(
        self, decoder: Endpoint, connector: Connector, now: float, lease: KvLease | None = None
    ) -> Salt:
        # A store finds KV by the salt, so its two legs must have the same.
        if connector.has_store:
            return Salt(new_secret(has_key=False))
        shared_salt_of = self._shared_salt_of if connector.can_read_expired_kv else None
        if shared_salt_of and (salt := shared_salt_of(str(decoder.address), now)):
            if self._last_shared.setdefault(decoder, salt) is not salt:
                self._last_shared[decoder] = salt
                decoder.forget_caches()
            if not lease or now + salt.margin < lease.expires(now):
                return salt
        salt = self._salts.pop(decoder.address, None)
        if salt and not salt.is_sound(now):
            salt.retire()
        secret = self._secrets.current(decoder.address, connector.can_read_expired_kv)
        if not salt or salt.secret is not secret:
            if salt and not shared_salt_of:
                decoder.forget_caches()
            salt = Salt(secret, is_stand_in=bool(shared_salt_of))
        self._salts[decoder.address] = salt
        if len(self._salts) > MOST_DECODERS:
            del self._salts[oldest := next(iter(self._salts))]
            self._secrets.forget(oldest)
        return salt

    def single_use(self) -> Salt:
        """Return a salt under which nothing is cached, and no other request will look."""
        return Salt(new_secret())
