"""Keeping requests away from a decoder's prefix cache once it may hold wrong KV. No I/O.

A decoder that reads KV after its lease caches another prompt's blocks under this prompt. Every
later request with the same start would get them, a retry first of all. No route of a production
engine empties that cache. But blocks are shared only between requests with the same `cache_salt`,
so a new salt for that decoder leaves all the old ones behind.
"""

import hashlib
import secrets

from proxy_core.body import RequestBody
from registry.address import Address

_MOST_DECODERS = 8192


class CacheSalts:
    """By address, since a decoder that has stalled may leave and join again with its cache."""

    def __init__(self, is_needed: bool) -> None:
        self._is_needed = is_needed
        self._secrets: dict[Address, bytes] = {}

    def distrust(self, decoder: Address) -> None:
        if self._is_needed:
            self._secrets.pop(decoder, None)
            self._secrets[decoder] = secrets.token_bytes(16)
            if len(self._secrets) > _MOST_DECODERS:
                del self._secrets[next(iter(self._secrets))]

    def salt_for(self, decoder: Address, body: RequestBody) -> str:
        """Empty for a decoder that has never been in doubt. Clients' own salts stay apart."""
        if not (secret := self._secrets.get(decoder)):
            return ""
        return hashlib.blake2s(body.raw("cache_salt"), key=secret).hexdigest()

    def single_use(self) -> str:
        """For a request whose KV no other must find."""
        return secrets.token_hex(16) if self._is_needed else ""
