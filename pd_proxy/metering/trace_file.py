"""Recording traffic for `lockstep replay`: times, lengths and salted hashes, but no text."""

import hashlib
import secrets
import time

from pd_proxy.scheduling.hashing import block_hashes
from pd_proxy.storage.line_file import Lines
from proxy_core.api.prompt import Prompt

VERSION = 1
_BLOCK_BYTES = 1024
# Hashing more would hold up other streams. It is about two million tokens.
_BLOCKS = tuple(slice(at, at + _BLOCK_BYTES) for at in range(0, 2**23, _BLOCK_BYTES))
# Every JSON library can read a number of this many bytes exactly.
_ID_BYTES = 6


def new_salt() -> bytes:
    return secrets.token_bytes(32)


class TraceFile:
    """Writes Mooncake's fields. The salt is never stored, so the file alone betrays no text."""

    def __init__(self, lines: Lines, salt: bytes) -> None:
        self._lines = lines
        self._salted = hashlib.blake2s(key=salt, digest_size=_ID_BYTES)

    def add(
        self, prompt: Prompt, seconds: float, tokens: tuple[int, int], labels: dict[str, str]
    ) -> None:
        """The request has just ended. `tokens` are those of its prompt and of its reply."""
        text, size = prompt.text(_BLOCKS[-1].stop)
        blocks = _BLOCKS[: len(text) // _BLOCK_BYTES]
        self._lines.add(
            {
                "version": VERSION,
                "timestamp": round(1000 * (time.time() - seconds)),
                "duration_ms": round(1000 * seconds),
                **labels,
                "input_length": tokens[0],
                "output_length": tokens[1],
                "block_size": max(1e-6, round(_BLOCK_BYTES * tokens[0] / max(1, size), 6)),
                "hash_ids": list(map(self._id_of, block_hashes(prompt.scope, text, blocks))),
            }
        )

    def _id_of(self, block_hash: int) -> int:
        salted = self._salted.copy()
        salted.update(block_hash.to_bytes(8))
        return int.from_bytes(salted.digest())
