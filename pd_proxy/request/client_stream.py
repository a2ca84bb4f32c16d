"""The one stream that a client sees, which several decode legs may feed in turn."""

import math
from collections.abc import Callable

from pd_proxy.request.keep_alive import COMMENT
from pd_proxy.request.validation import ReplyValidator, StreamValidator
from pd_proxy.resume.call_buffer import CallBuffer
from pd_proxy.resume.plan import CannotResume
from pd_proxy.resume.resumption import Resumption
from pd_proxy.resume.tokenizer import Tokenizer
from pd_proxy.resume.transcript import Transcript
from proxy_core.api.events import Ending, find_error
from proxy_core.errors import Cause, ProxyError, StartOver
from proxy_core.exchange.exchange import Exchange
from proxy_core.http.body import RequestBody
from proxy_core.http.field_values import is_true
from proxy_core.http.messages import Head
from proxy_core.relay.lane import Lane
from proxy_core.relay.leg import Leg, Source
from proxy_core.relay.sink import StreamSink
from proxy_core.relay.stream import Stream
from proxy_core.vllm.refusals import status_of
from proxy_core.vllm.requests import RETURN_TOKEN_IDS
from proxy_core.vllm.sifting import sift_choice_for_ids
from proxy_core.vllm.token_ids import ids_of
from registry import clock


class ClientStream:
    """Stands between the decode legs and the client's sink, and notes what the client has had."""

    __slots__ = (
        "_edit",
        "_exchange",
        "_hold",
        "_holds_calls",
        "_interruption",
        "_lane",
        "_leg",
        "_resumption",
        "_sink",
        "_stream_validator",
        "_transcript",
        "_withheld",
        "is_cut_by_us",
        "legs_relayed",
        "paused_at",
        "validator",
    )

    def __init__(
        self,
        exchange: Exchange,
        sink: StreamSink,
        resumable: bool,
        has_one_choice: bool,
        holds_calls: bool,
    ) -> None:
        self.legs_relayed = 0
        self.validator = ReplyValidator(exchange.route, exchange.body, has_one_choice)
        self._exchange = exchange
        self._sink = sink
        self._holds_calls = holds_calls and exchange.route.has_parsers
        self._transcript = None
        if resumable:
            self._transcript = Transcript(keeps_ids=is_true(exchange.body, RETURN_TOKEN_IDS))
        # Among several choices' events, one that is the last of its choice could pass unseen.
        self._lane = self._new_lane() if has_one_choice else None
        self._resumption: Resumption | None = None
        self._hold: CallBuffer | None = None
        self._edit: Callable[[bytes], bytes] = bytes
        self._leg: Leg | None = None
        self._interruption: ProxyError | None = None
        self.paused_at = math.inf  # since when the client has been behind in reading
        # While a suspension is being prepared: the leg's lane, and the events that have come since.
        self._withheld: tuple[Lane | None, list[bytes]] | None = None
        self.is_cut_by_us = False

    @property
    def wants_token_ids(self) -> bool:
        return self._transcript is not None

    @property
    def tokens_wish(self) -> bytes:
        """How a DP proxy should send the next leg's tokens. docs/link.md explains the values."""
        return b"notes" if self._lane and self._transcript else b"plain"

    async def relay(self, leg: Leg, stream: Stream, edit: Callable[[bytes], bytes]) -> Ending:
        """Relay one leg. `edit` corrects the usage, and only the first leg's `edit` is used."""
        if not self.legs_relayed:
            self._edit = edit
            if self._transcript and not Transcript.has_ids(stream.opening):
                self._transcript = None
        self._leg, self._stream_validator = leg, StreamValidator(self.validator, leg.peer)
        self._hold = CallBuffer() if self._holds_calls and self._transcript else None
        # Only the first leg has a lane, since the events of a later one must be rewritten.
        lane, self._lane = self._lane, None
        self.is_cut_by_us = False
        try:
            if self._resumption:
                ending = await self._relay_resumed(leg, stream, self._resumption)
            else:
                ending = await stream.copy_to(self, lane)
            if self._interruption:
                raise self._interruption
        except ProxyError:
            if not self.is_cut_by_us:
                raise
        finally:
            self.stop_withholding()
            self._leg = self._interruption = self._hold = self._withheld = None
        if self.is_cut_by_us:
            raise StartOver
        return ending

    def withhold(self) -> bool:
        """Pass nothing more to the client for now. Return False if the leg cannot be cut."""
        if not (self._transcript and self._leg) or self._leg.has_ended:
            return False
        lane = self._leg.lane
        self._leg.set_lane(None)
        self._withheld = lane, []
        return True

    def stop_withholding(self) -> None:
        if self._withheld and self._leg and not self.is_cut_by_us:
            (lane, events), self._withheld = self._withheld, None
            if not self._leg.has_ended:
                self._leg.set_lane(lane)
            self._send(b"".join(events), self._leg)

    @property
    def is_worth_cutting(self) -> bool:
        """Whether we are withholding events, and the reply has not ended among them."""
        if not (self._withheld and self._leg) or self._leg.has_ended:
            return False
        return not self._exchange.route.may_end_in(b"".join(self._withheld[1]))

    def cut(self) -> None:
        """Drop the withheld events and the leg. `relay` then raises StartOver."""
        assert self._leg is not None
        self.is_cut_by_us = True
        self._leg.fail(StartOver())

    def keep_alive(self) -> None:
        self._sink.write(COMMENT)

    def resumption(self, tokenizer: Tokenizer) -> Resumption | None:
        if self._transcript and not self._resumption:
            route, request = self._exchange.route, self._exchange.body
            self._resumption = Resumption(route, request, self._transcript, tokenizer)
        return self._resumption

    def token_counts(self) -> tuple[int, int] | None:
        """Return the tokens of the prompt and of the output so far, if we have their ids."""
        checkpoint = self._transcript.checkpoint() if self._transcript else None
        return (len(checkpoint.prompt), len(ids_of(checkpoint.notes))) if checkpoint else None

    async def finish_if_complete(self, tokenizer: Tokenizer) -> bool:
        """After a cut: if the reply has had its finish reason, write the rest ourselves."""
        resumption = self.resumption(tokenizer)
        if end := resumption and await resumption.missing_end():
            self._sink.write(self._edit(end))
        return bool(end)

    async def rewind(self) -> RequestBody | None:
        """After `finish_if_complete`: return the request that carries on, if there can be one.

        Raises CannotResume if this kind of request could have been resumed, but not at this cut.
        """
        return await self._resumption.rewind() if self._resumption else None

    def close(self) -> None:
        # The client's sink refers to us, and the cycle would keep the prompt until a full GC.
        del self._sink, self._exchange, self._edit, self._transcript, self._resumption
        del self._lane

    def pause_reading(self) -> None:
        self.paused_at = min(self.paused_at, clock.now())
        if self._leg:
            self._leg.pause_reading()

    def resume_reading(self) -> None:
        self.paused_at = math.inf
        if self._leg:
            self._leg.resume_reading()

    async def start(self, head: Head, source: Source) -> None:
        self.legs_relayed += 1
        await self._sink.start(head, self)

    def write(self, events: bytes) -> None:
        """Take events of the first leg that are not ordinary tokens."""
        leg = self._leg
        if leg is None or self._interruption:
            return
        if self._transcript and not self._transcript.keeps_ids:
            events = self._transcript.take_prompt(events)
        events, self._interruption = self._up_to_trouble(events, leg.peer)
        try:
            self._send(events, leg)
        except ProxyError as error:
            self._interruption = error.with_traceback(None)
        if self._interruption:
            leg.fail(self._interruption)

    def _new_lane(self) -> Lane | None:
        if not self._transcript:
            return self._sink.lane(self._exchange.route.sift, _no_notes)
        if self._transcript.keeps_ids:
            return None
        return self._sink.lane(sift_choice_for_ids, self._transcript.add_notes)

    async def _relay_resumed(self, leg: Leg, stream: Stream, resumption: Resumption) -> Ending:
        self.legs_relayed += 1
        splice = resumption.splice()
        while events := await stream.read():
            events, trouble = self._up_to_trouble(events, leg.peer)
            try:
                self._send(await splice.adapt(events), leg)
            except CannotResume as why:
                message = f"the stream was cut, and could not be resumed: {why}"
                raise ProxyError(502, message) from None
            if splice.has_ended_reply:
                return Ending.DONE
            if trouble:
                try:
                    raise trouble
                finally:
                    del trouble  # its traceback has this frame, which would make a cycle
        assert stream.ending is not None
        return stream.ending

    def _send(self, events: bytes, leg: Leg) -> None:
        if self._withheld:
            self._withheld[1].append(events)
            return
        if hold := self._hold:
            events = hold.pass_on(events)
            if hold.size:
                leg.set_lane(None)
                leg.check_size(hold.size)
        if events and self._transcript:
            events = self._transcript.note(events)
        if events:
            self._sink.write(self._edit(events))
        if self.paused_at < math.inf and not leg.paused:
            leg.pause_reading()

    def _up_to_trouble(self, events: bytes, peer: str) -> tuple[bytes, ProxyError | None]:
        """Return the events before any that the client must not see, and what that one meant."""
        trouble = None
        if found := self._stream_validator.find(events):
            events, trouble = events[: found[0]], found[1]
        # A named `error` becomes our own last events, which are those that make clients retry.
        if (event := find_error(events)) and (self._transcript or event.name == b"error"):
            error = ProxyError.refused(peer, status_of(event.payload), event.payload)
            # An engine says 500. A higher code is a DP proxy's, which has lost its rank.
            if error.status >= 500:
                error = error.correct_cause(Cause.FAILED if error.status == 500 else Cause.DIED)
            return events[: event.start], error
        return events, trouble


def _no_notes(notes: list[bytes]) -> None:
    """A stream that cannot be resumed needs none."""
