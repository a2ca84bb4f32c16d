"""The secret in a callback's URL, which names its worker. No I/O."""

import hashlib
import hmac
import secrets


class CallbackSecrets:
    """Any worker can tell that a secret is real, so a stranger's guesses go no further."""

    def __init__(self, key: bytes, me: str) -> None:
        self._key, self._me = key, me

    def new(self) -> str:
        return self._signed(f"{self._me}-{secrets.token_hex(8)}")

    def owner_of(self, secret: str) -> str:
        """Return the id of the worker that has made it, or "" if none has."""
        signed = self._signed(secret.rpartition("-")[0])
        is_real = secret.isascii() and hmac.compare_digest(secret, signed)
        return secret.partition("-")[0] if is_real else ""

    def _signed(self, name: str) -> str:
        text = name.encode(errors="replace")
        return f"{name}-{hashlib.blake2s(text, key=self._key, digest_size=16).hexdigest()}"
