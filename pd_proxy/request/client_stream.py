"""The one stream that a client sees, which several decode legs may feed in turn."""

import dataclasses
from collections.abc import Callable

from pd_proxy.request.validation import ReplyValidator, StreamValidator
from pd_proxy.resume import splice
from pd_proxy.resume.boundary import BoundaryCheck
from pd_proxy.resume.splice import Splice
from pd_proxy.resume.transcript import Transcript
from proxy_core.api.events import Ending, find_error
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.http.body import RequestBody
from proxy_core.http.field_values import is_true
from proxy_core.http.messages import Head
from proxy_core.relay.leg import Leg, Shortcut, Source
from proxy_core.relay.sink import StreamSink
from proxy_core.relay.stream import Stream
from proxy_core.vllm.refusals import status_of
from proxy_core.vllm.requests import RETURN_TOKEN_IDS
from proxy_core.vllm.token_ids import IdSplitter, unframed


class ClientStream:
    """Stands between the decode legs and the client's sink, and notes what the client has had."""

    __slots__ = (
        "_edit",
        "_ending",
        "_forward",
        "_interruption",
        "_leg",
        "_ordinary_end",
        "_original",
        "_paused",
        "_route",
        "_sink",
        "_splice",
        "_transcript",
        "legs_relayed",
        "validator",
    )

    def __init__(
        self, exchange: Exchange, sink: StreamSink, resumable: bool, has_one_choice: bool
    ) -> None:
        self.legs_relayed = 0
        self.validator = ReplyValidator(exchange.route, exchange.body, has_one_choice)
        self._route, self._original = exchange.route, exchange.body
        self._sink = sink
        self._transcript = None
        if resumable:
            keeps_ids = is_true(exchange.body, RETURN_TOKEN_IDS)
            self._transcript = Transcript(keeps_ids)
        self._splice: Splice | None = None
        self._edit: Callable[[bytes], bytes] = bytes
        self._leg: Leg | None = None
        self._interruption: ProxyError | None = None
        self._paused = False

    @property
    def wants_token_ids(self) -> bool:
        return self._transcript is not None

    @property
    def wants_split_ids(self) -> bool:
        """Whether ordinary tokens may come with their ids already split off."""
        transcript = self._transcript
        return bool(transcript and not transcript.keeps_ids and not self.legs_relayed)

    async def relay(self, leg: Leg, stream: Stream, edit: Callable[[bytes], bytes]) -> Ending:
        """Relay one leg. `edit` corrects the usage, and only the first leg's `edit` is used."""
        if not self.legs_relayed:
            self._edit = edit
            if self._transcript and not Transcript.has_ids(stream.opening):
                self._transcript = None
        self._leg, self._ending = leg, StreamValidator(self.validator, leg.peer)
        try:
            ending = await stream.copy_to(self)
            if self._interruption:
                raise self._interruption
            return ending
        finally:
            self._leg = self._interruption = None

    def finish_if_complete(self) -> bool:
        """After a cut: if the reply has had its finish reason, write the rest ourselves."""
        checkpoint = self._transcript and self._transcript.rewind()
        if not checkpoint:
            self._transcript = None
        elif checkpoint.is_finished:
            self._sink.write(self._edit(splice.missing_end(self._original, checkpoint)))
        return bool(checkpoint and checkpoint.is_finished)

    async def rewind(self, check: BoundaryCheck, model: str) -> RequestBody | None:
        """After a cut: return the request that carries on from there, if there can be one."""
        transcript = self._transcript
        if not (transcript and (checkpoint := transcript.rewind())):
            return None
        surplus = await check.surplus(self._route, model, checkpoint)
        if surplus is None or (surplus and transcript.keeps_ids):
            return None
        if surplus:
            transcript.drop(surplus)
            checkpoint = dataclasses.replace(checkpoint, output=checkpoint.output[:-surplus])
        self._splice = Splice(checkpoint)
        return splice.continuation(self._route, self._original, checkpoint)

    def close(self) -> None:
        # The client's sink refers to us, and the cycle would keep the prompt until a full GC.
        del self._sink, self._original, self._edit, self._transcript

    def pause(self) -> None:
        self._paused = True
        if self._leg:
            self._leg.pause()

    def resume(self) -> None:
        self._paused = False
        if self._leg:
            self._leg.resume()

    async def start(self, head: Head, source: Source) -> None:
        self.legs_relayed += 1
        if self.legs_relayed == 1:
            await self._sink.start(head, self)

    def shortcut(self) -> Shortcut | None:
        to_client, shape, transcript = (
            self._sink.shortcut(),
            self._route.token_shape,
            self._transcript,
        )
        if not (to_client and shape) or self._splice or (transcript and transcript.keeps_ids):
            return None
        if transcript:
            forward_token = transcript.fast_path_to(to_client.forward_chunk)
            splitter = IdSplitter(shape, forward_token, self._write_chunk)
            return Shortcut(splitter.forward_chunk, forward_token)
        # Among several choices' events, one that is the last of its choice could pass unseen.
        if not self.validator.has_one_choice:
            return None
        self._forward, self._ordinary_end = to_client.forward_chunk, shape.end_without_ids
        return Shortcut(self._forward_if_ordinary)

    def write(self, events: bytes) -> None:
        leg = self._leg
        if leg is None or self._interruption:
            return
        if self._transcript and not (self._splice or self._transcript.keeps_ids):
            events = self._transcript.take_prompt(events)
        events, interruption = self._up_to_trouble(events, leg.peer)
        try:
            events = self._splice.adapt(events) if self._splice else events
        except ProxyError as error:
            events, interruption, self._transcript = b"", error.with_traceback(None), None
        if events and self._transcript:
            events = self._transcript.note(events)
        if events:
            self._sink.write(self._edit(events))
        if interruption:
            self._interruption = interruption
            leg.fail(interruption)
        elif self._paused and not leg.paused:
            leg.pause()

    def _forward_if_ordinary(self, chunk: bytes) -> None:
        if chunk.endswith(self._ordinary_end):
            self._forward(chunk)
        else:
            self._write_chunk(chunk)

    def _write_chunk(self, chunk: bytes) -> None:
        self.write(unframed(chunk))

    def _up_to_trouble(self, events: bytes, peer: str) -> tuple[bytes, ProxyError | None]:
        """Return the events before any that the client must not see, and what that one meant."""
        trouble = None
        if found := self._ending.find(events):
            events, trouble = events[: found[0]], found[1]
        if self._transcript and (event := find_error(events)):
            error = ProxyError.refused(peer, status_of(event.payload), event.payload)
            # An engine says 500. A higher code is a DP proxy's, which has lost its rank.
            if error.status >= 500:
                error = error.correct_cause(Cause.FAILED if error.status == 500 else Cause.DIED)
            return events[: event.start], error
        return events, trouble
