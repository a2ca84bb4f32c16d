"""Reading the replies of /generate."""

import msgspec

from proxy_core.api import NATIVE
from proxy_core.api.events import Event
from proxy_core.api.native_results import Result
from proxy_core.api.notes import ODD_EVENT
from proxy_core.api.reader import Reader, Sift
from proxy_core.errors import FULL
from proxy_core.http.events import as_event, framed

_RESULT = msgspec.json.Decoder(Result)


class NativeReader(Reader):
    """The ids of the output are the client's answer, so they are never hidden."""

    def __init__(self) -> None:
        super().__init__(NATIVE)

    def event(self, raw: bytes) -> Event:
        event = _with_usage(super().event(raw))
        finish = event.parsed.finish if isinstance(event.parsed, Result) else None
        # A stream's refusal looks like an abort, but must not count against its engine.
        if finish and (status := finish.status_code) and (status < 500 or status in FULL):
            return super().event(as_event({"error": {"message": finish.message, "code": status}}))
        return event

    def whole(self, body: bytes) -> Event:
        return _with_usage(super().whole(body))

    def sift(self, event: bytes) -> tuple[bytes, bytes] | None:
        return _sift(event, takes_notes=False)

    def sift_for(self, takes_notes: bool, hides_ids: bool) -> Sift:
        return _sift if takes_notes else self.sift


def _sift(event: bytes, takes_notes: bool = True) -> tuple[bytes, bytes] | None:
    # This runs once per token.
    try:
        result = _RESULT.decode(event.removeprefix(b"data:"))
        if result.error or not result.meta_info or result.meta_info.finish_reason:
            return None
        return framed(event), result.note(event) if takes_notes else b""
    except ODD_EVENT:
        return None


def _with_usage(event: Event) -> Event:
    if isinstance(event.parsed, Result):
        event.note_usage(event.parsed.counts())
    return event
