"""The secret in a callback's URL. It names its worker, and hides the body from others. No I/O."""

import hashlib
import hmac
import secrets

_NONCE_BYTES = 16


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

    def seal(self, secret: str, body: bytes) -> tuple[str, bytes]:
        """Return a name for the secret, and the body in a form that needs the secret."""
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return secret.rpartition("-")[0], nonce + _masked(body, secret, nonce)

    def unseal(self, name: str, sealed: bytes) -> tuple[str, bytes]:
        """Undo `seal`. The signature on every message shows that nothing has been changed."""
        secret = self._signed(name)
        return secret, _masked(sealed[_NONCE_BYTES:], secret, sealed[:_NONCE_BYTES])

    def _signed(self, name: str) -> str:
        text = name.encode(errors="replace")
        return f"{name}-{hashlib.blake2s(text, key=self._key, digest_size=16).hexdigest()}"


def _masked(data: bytes, secret: str, nonce: bytes) -> bytes:
    mask = hashlib.shake_256(secret.encode() + nonce).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(mask)).to_bytes(len(data))
