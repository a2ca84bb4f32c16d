"""Parsing one route's events and replies, each of them once. No I/O."""

from collections.abc import Callable
from typing import Any

import msgspec

from proxy_core.api import ROUTES
from proxy_core.api.choices import DONE
from proxy_core.api.events import Event, Payload, Span
from proxy_core.api.route import Route
from proxy_core.http.decoding import decode_or_none
from proxy_core.http.events import framed, name_and_payload, split_events

# Takes one event. If that is an ordinary token, returns what the client gets, framed as an HTTP
# chunk, and a packed note of it. Either can be empty.
Sift = Callable[[bytes], tuple[bytes, bytes] | None]

_LONGEST_DONE = 64
_ERROR_NAMES = {name for route in ROUTES.values() for name in route.error_events}
_OPENING_NAMES = {name for route in ROUTES.values() for name in route.opening_events}
_LAST_NAMES = {name for route in ROUTES.values() for name in route.last_events}


class Reader:
    """Reads what the API says. An engine family gives it a payload with the engines' own fields."""

    # Whether a reply that a shutdown or a pause has cut can look like a whole one.
    hides_aborts = False
    turned_down = b""  # the last event that a sift has parsed, and found not to be ordinary

    def __init__(self, route: Route, payload: type[Payload] | None = None) -> None:
        self.route = route
        self._decoder = self._reply_decoder = msgspec.json.Decoder(payload or route.payload)

    def event(self, raw: bytes) -> Event:
        name, payload = name_and_payload(raw)
        if payload is None:
            return Event.comment(raw)
        if len(payload) < _LONGEST_DONE and bytes(payload).strip() == DONE:
            event = Event(raw)
            event.note_meaning(b"", True, False, True, self.route.bare_end == b"")
            return event
        is_token = name and self.route.token_event and self.route.token_event.match(raw)
        is_known = is_token or name in _ERROR_NAMES
        parsed = None if is_known else decode_or_none(self._decoder, payload)
        if not name:
            return self._event_of(raw, parsed, raw)
        event, is_last = Event(raw, parsed), name in _LAST_NAMES
        is_output, is_error = name not in _OPENING_NAMES, name in _ERROR_NAMES
        event.note_meaning(name, is_output, is_error, is_last, name == self.route.bare_end)
        return event

    def events(self, events: bytes) -> list[Event]:
        """Read whole events that we have written ourselves."""
        return list(map(self.event, split_events(events)))

    def whole(self, body: bytes) -> Event:
        """Read a reply that is not a stream."""
        return Event(body, decode_or_none(self._reply_decoder, body))

    def follows_a_token(self, opening: Event) -> bool:
        """Say whether an event of the opening proves that the engine has generated a token."""
        if opening.name:
            return opening.name in self.route.events_after_a_token
        return not opening.is_comment

    def sift(self, event: bytes) -> tuple[bytes, bytes] | None:
        """The `Sift` for a stream whose events reach the client unchanged."""
        is_token = self.route.token_event and self.route.token_event.match(event)
        return (framed(event), b"") if is_token and event.count(b"\n\n") == 1 else None

    def sift_for(self, takes_notes: bool, hides_ids: bool) -> Sift:
        """Only a route that has token ids can leave notes."""
        return self.sift

    def token_id_spans(self, event: Event) -> list[Span]:
        """Find its lists of token ids, even if it could not be parsed."""
        return []

    def with_ids(self, event: bytes, packed_note: bytes) -> bytes:
        """Undo a sift's hiding of an event's ids. `event` is empty if it had nothing else."""
        return event

    def count_from_start(self, choice: dict[str, Any], earlier_tokens: int) -> None:
        """In a choice of a resumed leg, correct any positions that count from that leg's start."""

    def _event_of(self, raw: bytes, parsed: Payload | None, source: bytes) -> Event:
        """Make an event that has no name."""
        event = Event(raw, parsed, source)
        is_error = parsed is not None and (bool(parsed.error) or parsed.object == "error")
        if is_error or (parsed and parsed.is_opening()):
            event.note_meaning(b"", is_error, is_error, False, False)
        return event
