"""The fast path, on which ordinary tokens go from a transport to a sink.

They bypass the event framer, the checks and the task of their request.
"""

from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Protocol

from proxy_core.api.reader import Sift
from proxy_core.relay.write_batch import Write, WriteBatch

# Takes a token's note, and returns the chunk that the client gets in place of the engine's.
Rewrite = Callable[[bytes], bytes]

_WRITE, _NOTES, _REWRITE = attrgetter("_write"), attrgetter("_notes"), attrgetter("_rewrite")


class Lane(Protocol):
    """One stream's fast path."""

    def take(self, event: bytes) -> bool:
        """Pass one event on if it is an ordinary token. Otherwise return False."""

    def collect(self) -> int:
        """Settle the tokens taken since the last call, and return how many there were."""


class ClientLane:
    """A lane to a client's socket."""

    __slots__ = ("_batch", "_notes", "_on_notes", "_rewrite", "_sift", "_write")

    def __init__(
        self,
        batch: WriteBatch,
        write: Write,
        sift: Sift,
        on_notes: Callable[[list[bytes]], None],
        rewrite: Rewrite | None,
    ) -> None:
        """`collect` gives `on_notes` one note for each token."""
        self._batch, self._write, self._sift, self._on_notes = batch, write, sift, on_notes
        self._rewrite = rewrite
        self._notes: list[bytes] = []

    def take(self, event: bytes) -> bool:
        # This runs once per token.
        if not (token := self._sift(event)):
            return False
        batch = self._batch
        if not batch.writes:
            batch.flush_soon()
        batch.writes.append(self._write)
        batch.chunks.append(self._rewrite(token[1]) if self._rewrite else token[0])
        self._notes.append(token[1])
        return True

    def collect(self) -> int:
        if notes := self._notes:
            self._notes = []
            self._on_notes(notes)
        return len(notes)

    @staticmethod
    def take_sifted(
        lanes: Sequence["ClientLane"], chunks: Sequence[bytes], notes: Sequence[bytes]
    ) -> None:
        """Pass on tokens that a DP proxy has sifted, one for each lane. A chat's need no Python."""
        if any(map(_REWRITE, lanes)):
            tokens = zip(map(_REWRITE, lanes), chunks, notes, strict=True)
            chunks = [rewrite(note) if rewrite else chunk for rewrite, chunk, note in tokens]
        lanes[0]._batch.add_all(map(_WRITE, lanes), chunks)
        deque(map(list.append, map(_NOTES, lanes), notes), maxlen=0)
