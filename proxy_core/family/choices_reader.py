"""Reading completions and chats, and telling an ordinary token from all other events."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from proxy_core.api.events import Event, Span
from proxy_core.api.notes import ODD_EVENT, Kind, pack_note, unpack_note
from proxy_core.api.reader import Reader, Sift
from proxy_core.api.route import Route
from proxy_core.family.choices import Chunk, ChunkWithIdentity, Completion
from proxy_core.http.body import NULL

_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?\[')
_ANY_IDS = re.compile(rb'token_ids": ?(\[[^\]]*\])')
_IDS_KEY, _NO_IDS = b'"token_ids"', b'"token_ids":null'
_BESIDE = "reasoning_content"
_CACHED = re.compile(rb'"prompt_tokens_details": ?\{')
# Plain numbers pack faster than the members of an enum.
_NOTHING, _REASONING, _CONTENT, _, _ARGUMENTS = map(int, Kind)


class ChoicesReader(Reader):
    """Completions and chat, whose replies can have token ids."""

    # Whether a decoder counts the KV that it was handed as cached, which the filters must correct.
    overstates_cache = True

    def __init__(
        self,
        route: Route,
        reply: type[Completion] = Completion,
        token: type[Chunk] = Chunk,
        event: type[Chunk] = ChunkWithIdentity,
    ) -> None:
        """A family gives the payloads of a whole reply, of a token, and of any other event."""
        super().__init__(route, event)
        self._reply_decoder = msgspec.json.Decoder(reply)
        self._token_decoder = msgspec.json.Decoder(token)
        # What the sift made of `turned_down`, and from which bytes. `event` is asked for it next.
        self._parsed: tuple[Chunk | None, bytes] = None, b""
        modes = [(False, False), (True, False), (True, True)]
        self._sifts = {mode: self._new_sift(*mode) for mode in modes}

    def event(self, raw: bytes) -> Event:
        return _around_prompt_ids(self._event, raw)

    def whole(self, body: bytes) -> Event:
        return _around_prompt_ids(super().whole, body)

    def token_id_spans(self, event: Event) -> list[Span]:
        return [found.span(1) for found in _ANY_IDS.finditer(event.raw)]

    def sift_for(self, takes_notes: bool, hides_ids: bool) -> Sift:
        return self._sifts[takes_notes, takes_notes and hides_ids]

    def with_ids(self, event: bytes, packed_note: bytes) -> bytes:
        if not packed_note or (ids := unpack_note(packed_note).ids) is None:
            return event
        event = event or b'data: {"choices":[{"index":0,"delta":{},%b}]}\n\n' % _NO_IDS
        before, _, after = event.rpartition(_NO_IDS)
        return b'%b"token_ids":%b%b' % (before, msgspec.json.encode(ids), after)

    def _event(self, raw: bytes) -> Event:
        if raw == self.turned_down and self._parsed[0] and raw.startswith(b"data:"):
            return self._event_of(raw, *self._parsed)
        return super().event(raw)

    def _new_sift(self, takes_notes: bool, hides_ids: bool) -> Sift:
        """An event is ordinary if it only adds to one choice's text, reasoning or tool arguments.

        Any other event goes to the filters, which are slower but give the same result.
        """
        decode_chunk, checks_usage = self._token_decoder.decode, self.overstates_cache

        def sift(event: bytes) -> tuple[bytes, bytes] | None:
            # This runs once per token.
            chunk = None
            try:
                chunk = decode_chunk(payload := event.removeprefix(b"data:"))
                [choice] = chunk.choices or []
                kind, text, ids, delta = _CONTENT, choice.text, choice.token_ids, choice.delta
                # SGLang has a null `reasoning_content` beside every piece of content.
                if delta and not (
                    (text := delta.get("content"))
                    and (len(delta) == 1 or (len(delta) == 2 and delta.get(_BESIDE, 0) is None))
                ):
                    kind, text = _shown_by(delta)
                is_ordinary = not (
                    choice.finish_reason
                    or chunk.error
                    or (choice.prompt_token_ids is not NULL and choice.prompt_token_ids != NULL)
                    or (chunk.usage is not NULL and checks_usage and _CACHED.search(chunk.usage))
                    or (chunk.kv_transfer_params is not NULL and chunk.kv_transfer_params != NULL)
                    or (chunk.ec_transfer_params is not NULL and chunk.ec_transfer_params != NULL)
                )
                if not takes_notes:
                    note = b""
                elif text and type(text) is str:
                    note = pack_note((kind, text, ids))
                elif delta == {} and ids:
                    # The engine sends this event only because ids were asked for.
                    note = pack_note((_NOTHING, "", ids))
                    if hides_ids and is_ordinary:
                        return b"", note
                else:
                    is_ordinary = False
            except ODD_EVENT:
                is_ordinary = False
            if not is_ordinary:
                self.turned_down, self._parsed = event, (chunk, payload)
                return None
            if hides_ids and ids is not None:
                before, _, after = event.partition(_IDS_KEY)
                # A field that we do not know could have the same key inside.
                if after[:2] != b":[" or _IDS_KEY in after:
                    return None
                event = before + _NO_IDS + after.partition(b"]")[2]
            return b"%x\r\n%b\r\n" % (len(event), event), note

        return sift


def _shown_by(delta: dict[str, Any]) -> tuple[int, object]:
    """Return the one thing that a token adds. Raises one of ODD_EVENT for any other delta."""
    text, reasoning = delta.get("content"), delta.get("reasoning") or delta.get("reasoning_content")
    if calls := delta.get("tool_calls"):
        [call] = calls
        if text or reasoning or call["function"].get("name") or delta.get("role"):
            raise ValueError
        return _ARGUMENTS, call["function"].get("arguments")
    if (text and reasoning) or delta.get("role"):
        raise ValueError
    return (_REASONING, reasoning) if reasoning else (_CONTENT, text)


def _around_prompt_ids(read: Callable[[bytes], Event], raw: bytes) -> Event:
    """The prompt's ids can be megabytes of digits, so the parser gets null in their place."""
    # In a JSON string the key's quotes would be escaped, so only a key matches.
    found = _PROMPT_IDS.search(raw)
    if not (found and (end := raw.find(b"]", found.end()) + 1)):
        return read(raw)
    start = found.end() - 1
    event = read(b"%bnull%b" % (raw[:start], raw[end:]))
    if any(first <= start < last for first, last in event.transfer_param_spans()):
        return read(raw)
    event.note_prompt_ids(memoryview(raw)[start:end], (start, start + len(NULL)))
    return event
