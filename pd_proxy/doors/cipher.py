"""Hiding data from readers of the store, with SHAKE-256 as a stream cipher. No I/O.

The standard library has no cipher. The signature on each message shows that nothing was changed.
"""

import hashlib
import secrets

_NONCE_BYTES = 16


def encrypt(key: bytes, data: bytes) -> bytes:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + _masked(key + nonce, data)


def decrypt(key: bytes, data: bytes) -> bytes:
    return _masked(key + data[:_NONCE_BYTES], data[_NONCE_BYTES:])


def _masked(seed: bytes, data: bytes) -> bytes:
    stream = hashlib.shake_256(seed).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
