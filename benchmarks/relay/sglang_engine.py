"""The engine as SGLang, where neither leg is answered until both have come to their room."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from benchmarks.relay import sglang_events, sglang_replies, shapes
from benchmarks.relay.bodies import BODY
from benchmarks.relay.connection import NOT_FOUND, STREAM_HEAD, Connection, chunked, running, whole
from benchmarks.relay.events import new_id


class _Leg(NamedTuple):
    connection: "_SglangConnection"
    tag: shapes.Tag | None
    reply: Iterator[bytes]


# The first leg of each hand-off, until the second comes.
_rooms: dict[int, _Leg] = {}


class _SglangConnection(Connection):
    role: bytes

    def _generate(self, path: str, body: bytes) -> None:
        request, tag = BODY.decode(body), shapes.Tag.last_in(body)
        if (room := request.bootstrap_room) is None:
            self._transport.write(whole(sglang_replies.NO_ROOM, status=b"400 Bad Request"))
            return
        asked = request.asked(request.rid.encode() or new_id() + new_id(), tag)
        plan = tag.shape.plan if tag else shapes.only_text
        if self.role == b"prefill":
            asked, plan = replace(asked, tokens=1), shapes.only_text
        if not request.stream:
            reply = iter([whole(sglang_replies.generated(path, asked))])
        elif path == shapes.MESSAGES:
            self._transport.write(STREAM_HEAD)
            reply = chunked(sglang_events.messages(asked))
        elif path == shapes.CHAT:
            reply = _after_head(chunked(sglang_events.chat(asked, plan, request)))
        else:
            reply = _after_head(chunked(sglang_events.completions(asked)))
        _meet(room, _Leg(self, tag, reply))

    def _other_route(self, path: str, body: bytes) -> bytes:
        match path.partition("?")[0]:
            case "/health" | "/ready":
                return whole(b"")
            case "/v1/models":
                return whole(sglang_replies.MODELS)
            case "/server_info" | "/model_info":
                # We have no bootstrap server, so a prefiller names its own port.
                return whole(sglang_replies.settings(self.role, self._port))
            case "/v1/loads":
                return whole(sglang_replies.loads(self.role, *self._load()))
        return NOT_FOUND


class PrefillerConnection(_SglangConnection):
    """A connection to a prefiller, which stops after one token."""

    role = b"prefill"


class DecoderConnection(_SglangConnection):
    """A connection to a decoder, whose output includes the prefiller's token."""

    role = b"decode"


def _after_head(steps: Iterator[bytes]) -> Iterator[bytes]:
    """The head of a chat or a completion waits for the first token."""
    return itertools.chain([STREAM_HEAD + next(steps)], steps)


def _meet(room: int, leg: _Leg) -> None:
    if not (other := _rooms.pop(room, None)):
        _rooms[room] = leg
        return
    prefill, decode = (leg, other) if leg.connection.role == b"prefill" else (other, leg)
    if prefill.tag != decode.tag or prefill.connection.role == decode.connection.role:
        raise ValueError(f"the legs in room {room} are not those of one hand-off")
    running[prefill.connection], running[decode.connection] = prefill.reply, decode.reply
    prefill.connection.step()
