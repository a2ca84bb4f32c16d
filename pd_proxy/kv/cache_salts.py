"""Salting decode legs, and retiring a decoder's secret once our KV may have been read too late.

This is local state, beside the agreed state of decoder_secrets.py. No I/O.
"""

import hashlib
import math

import msgspec

from pd_proxy.connectors.base import Connector
from pd_proxy.kv.decoder_secrets import DecoderSecrets, Secret, new_secret
from pd_proxy.kv.lease import KvLease
from proxy_core.endpoints.endpoint import Endpoint
from registry.address import Address

_MOST_DECODERS = 8192


class Salt:
    """Our use of one secret. What is cached under it is sound until KV may be read too late."""

    def __init__(self, secret: Secret, secrets: DecoderSecrets) -> None:
        self.secret, self._secrets = secret, secrets
        self._unread: set[KvLease] = set()
        self._sound_until = math.inf  # a lower bound, since a lease is only ever extended

    @property
    def is_spoilt(self) -> bool:
        return self.secret.is_spoilt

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
        self._secrets.retire(self.secret)

    def spoil(self) -> None:
        self._secrets.spoil(self.secret)

    def is_sound(self, now: float) -> bool:
        if self.secret.is_spoilt:
            return False
        if now >= self._sound_until:
            self._sound_until = min((one.expires(now) for one in self._unread), default=math.inf)
        return now < self._sound_until


class CacheSalts:
    """One serves the whole process, because deployments can share a decoder."""

    def __init__(self, secrets: DecoderSecrets) -> None:
        self._secrets = secrets
        self._salts: dict[Address, Salt] = {}  # the least recently used first

    def of(self, decoder: Endpoint, connector: Connector, now: float) -> Salt:
        # A store finds KV by the salt, so its two legs must have the same.
        if connector.has_store:
            return Salt(new_secret(has_key=False), self._secrets)
        salt = self._salts.pop(decoder.address, None)
        if salt and not salt.is_sound(now):
            salt.retire()
        secret = self._secrets.current(decoder.address, connector.can_read_expired_kv)
        if not salt or salt.secret is not secret:
            if salt:
                decoder.forget_caches()
            salt = Salt(secret, self._secrets)
        self._salts[decoder.address] = salt
        if len(self._salts) > _MOST_DECODERS:
            del self._salts[oldest := next(iter(self._salts))]
            self._secrets.forget(oldest)
        return salt

    def single_use(self) -> Salt:
        """Return a salt under which nothing is cached, and no other request will look."""
        return Salt(new_secret(), self._secrets)
