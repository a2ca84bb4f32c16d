"""The fast path from a rank onto the link, in the form that the front door has asked for."""

from proxy_core.api.route import Route
from proxy_core.http import messages as http
from proxy_core.http.events import framed
from proxy_core.link.outbox import Outbox
from proxy_core.link.records import Chunk, Token
from proxy_core.link.window import SendWindow
from proxy_core.vllm.sifting import Sift, sift_choice_for_ids
from proxy_core.vllm.token_ids import NO_IDS, Kind, unpack_notes

_IDS_LAST = NO_IDS + b"}]}\n\n\r\n"


class ColumnLane:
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


class ChunkLane(ColumnLane):
    """Sends a record for each token, to a front door that has not asked for columns."""

    __slots__ = ()

    def take(self, event: bytes) -> bool:
        if not (token := self._sift(event)):
            return False
        self._taken += 1
        self._outbox.add_tokens(self._record(event, *token))
        self._window.note_sent(len(event))
        return True

    def _record(self, event: bytes, chunk: bytes, packed_note: bytes) -> Chunk | Token:
        if not packed_note:
            return Chunk(self._id, chunk)
        # A Token record can stand only for text whose ids come last in its event.
        [note] = unpack_notes(packed_note, 1)
        if note.kind is Kind.CONTENT and note.ids and chunk.endswith(_IDS_LAST):
            whole = framed(event)
            start, _, rest = whole.rpartition(b"[")
            ids, _, tail = rest.partition(b"]")
            if len(ids) >= 2:
                return Token(self._id, start + b"null".ljust(len(ids) + 2) + tail, ids + b"]")
        return Chunk(self._id, framed(event))


def lane_for(
    route: Route, headers: http.Headers, outbox: Outbox, window: SendWindow, request_id: int
) -> ColumnLane:
    wish = http.header(headers, http.TOKENS)
    is_columns = wish in (b"plain", b"notes")
    takes_ids = wish == b"notes" if is_columns else http.header(headers, http.SPLIT_IDS)
    sift = sift_choice_for_ids if takes_ids and route.streams_token_ids else route.sift
    return (ColumnLane if is_columns else ChunkLane)(outbox, window, request_id, sift)
