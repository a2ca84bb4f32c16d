"""The secret from which each decoder's salts are made. No I/O.

A decoder that reads KV after its lease caches another prompt's blocks under this prompt. Later
requests with the same prefix would reuse the wrong blocks, and so would this request's own retry.
No route of a production engine empties that cache. But only requests with the same salt share
blocks, so giving that decoder a new secret leaves all its old blocks behind.

We cannot know what other front doors have had reason to doubt, or an earlier process on our port.
So even a decoder's first secret is random. These secrets are one worker's own, and shared_salts.py
has those that workers share.
"""

import secrets

import msgspec

from registry.address import Address


class Secret(msgspec.Struct, eq=False):
    key: bytes  # empty if the decoder has never needed one
    is_retired: bool = False  # it is to be given to no more requests
    is_spoilt: bool = False  # an engine has shown that something cached under it may be wrong

    def retire(self) -> None:
        self.is_retired = True

    def spoil(self) -> None:
        self.is_retired = self.is_spoilt = True


def new_secret(has_key: bool = True) -> Secret:
    return Secret(secrets.token_bytes(16) if has_key else b"")


class DecoderSecrets:
    """It goes by address, since a decoder can rejoin, or change deployment, with its cache."""

    def __init__(self) -> None:
        self._current: dict[Address, Secret] = {}

    def current(self, decoder: Address, needs_key: bool) -> Secret:
        secret = self._current.get(decoder)
        if not secret or secret.is_retired or (needs_key and not secret.key):
            secret = self._current[decoder] = new_secret(needs_key or secret is not None)
        return secret

    def forget(self, decoder: Address) -> None:
        del self._current[decoder]
