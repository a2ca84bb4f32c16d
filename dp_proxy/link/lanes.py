"""The fast path from a rank onto the link, in the form that the front door has asked for."""

from proxy_core.api.reader import Sift
from proxy_core.link.outbox import Outbox
from proxy_core.link.window import SendWindow


class LinkLane:
    """Sends tokens in `Tokens` records."""

    __slots__ = ("_id", "_outbox", "_sift", "_taken", "_window")

    def __init__(self, outbox: Outbox, window: SendWindow, request_id: int, sift: Sift) -> None:
        self._outbox, self._window, self._id, self._sift = outbox, window, request_id, sift
        self._taken = 0

    def take(self, event: bytes) -> bool:
        # This runs once per token.
        if not (token := self._sift(event)):
            return False
        self._taken += 1
        self._outbox.add_token(self._id, token[0], token[1])
        self._window.note_sent(len(event))
        return True

    def collect(self) -> int:
        taken, self._taken = self._taken, 0
        return taken
