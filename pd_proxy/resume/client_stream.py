"""The one stream that a client sees, which several decode legs may feed in turn."""

import dataclasses
from collections.abc import Callable

from pd_proxy.request.endings import Endings, StreamEnding
from pd_proxy.resume import splice
from pd_proxy.resume.boundary import BoundaryCheck
from pd_proxy.resume.splice import Splice
from pd_proxy.resume.transcript import Transcript
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.http.body import RequestBody
from proxy_core.http.events import Ending, find_error
from proxy_core.http.field_values import is_true
from proxy_core.http.messages import SPLIT_IDS, Head, Headers
from proxy_core.relay.leg import Leg, Source
from proxy_core.relay.sink import Stream, StreamSink
from proxy_core.vllm.refusals import status_of
from proxy_core.vllm.token_ids import ENDINGS_WITHOUT_IDS, IdSplitter, Write, unframed


class ClientStream:
    """To each leg it is the sink, and to the client's sink it is the source."""

    __slots__ = (
        "_edit",
        "_ending",
        "_forward",
        "_interruption",
        "_leg",
        "_ordinary_end",
        "_original",
        "_path",
        "_paused",
        "_sink",
        "_splice",
        "_transcript",
        "endings",
        "streams_relayed",
    )

    def __init__(
        self, exchange: Exchange, sink: StreamSink, resumable: bool, has_one_choice: bool
    ) -> None:
        self.streams_relayed = 0
        self.endings = Endings(exchange.path, exchange.body, has_one_choice)
        self._path, self._original = exchange.path, exchange.body
        self._sink = sink
        self._transcript = None
        if resumable:
            keeps_ids = is_true(exchange.body, "return_token_ids")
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
    def orders(self) -> Headers:
        """A DP proxy has CPU to spare, so it takes the ids out for us where it can."""
        transcript = self._transcript
        splits = transcript and not transcript.keeps_ids and not self.streams_relayed
        return [(SPLIT_IDS, b"1")] if splits else []

    async def relay(self, leg: Leg, stream: Stream, edit: Callable[[bytes], bytes]) -> Ending:
        """`edit` corrects the usage. The first leg's stands, since it is about the real prompt."""
        if not self.streams_relayed:
            self._edit = edit
            if self._transcript and not Transcript.has_ids(stream.opening):
                self._transcript = None
        self._leg, self._ending = leg, StreamEnding(self.endings, leg.peer)
        try:
            ending = await stream.copy_to(self)
            if self._interruption:
                raise self._interruption
            return ending
        finally:
            self._note_last_token(leg)
            self._leg = self._interruption = None

    def finish_if_complete(self) -> bool:
        """After a cut: if the reply has had its finish reason, write the rest ourselves."""
        progress = self._transcript and self._transcript.rewind()
        if not progress:
            self._transcript = None
        elif progress.is_finished:
            self._sink.write(self._edit(splice.missing_end(self._original, progress)))
        return bool(progress and progress.is_finished)

    async def rewind(self, seams: BoundaryCheck, model: str) -> RequestBody | None:
        """After a cut: the request that carries on from there, if there can be one."""
        transcript = self._transcript
        if not (transcript and (progress := transcript.rewind())):
            return None
        surplus = await seams.surplus(self._path, model, progress)
        if surplus is None or (surplus and transcript.keeps_ids):
            return None
        if surplus:
            transcript.drop(surplus)
            progress = dataclasses.replace(progress, output=progress.output[:-surplus])
        self._splice = Splice(progress)
        return splice.continuation(self._path, self._original, progress)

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
        self.streams_relayed += 1
        if self.streams_relayed == 1:
            await self._sink.start(head, self)

    @property
    def forward_chunk(self) -> Write | None:
        forward, transcript = self._sink.forward_chunk, self._transcript
        if forward is None or self._splice or (transcript and transcript.keeps_ids):
            return None
        if transcript and self._leg:
            self._leg.token_ids, self._leg.forward_token = transcript.ids, forward
            return IdSplitter(self._path, self._leg, forward, self._write_chunk).forward_chunk
        # Among several choices' events, one that is the last of its choice could pass unseen.
        if self._path not in ENDINGS_WITHOUT_IDS or not self.endings.has_one_choice:
            return None
        self._forward, self._ordinary_end = forward, ENDINGS_WITHOUT_IDS[self._path]
        return self._forward_if_ordinary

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
            self._note_last_token(leg)
            events = self._transcript.note(events)
        if events:
            self._sink.write(self._edit(events))
        if interruption:
            self._interruption, leg.forward_chunk, leg.forward_token = interruption, None, None
            leg.fail(interruption)
        elif self._paused and not leg.paused:
            leg.pause()

    def _note_last_token(self, leg: Leg) -> None:
        if leg.last_token and self._transcript:
            self._transcript.note_last_token(leg.last_token)
        leg.last_token = b""

    def _forward_if_ordinary(self, chunk: bytes) -> None:
        if chunk.endswith(self._ordinary_end):
            self._forward(chunk)
        else:
            self._write_chunk(chunk)

    def _write_chunk(self, chunk: bytes) -> None:
        self.write(unframed(chunk))

    def _up_to_trouble(self, events: bytes, peer: str) -> tuple[bytes, ProxyError | None]:
        """The events before any that the client must not see, and what that one meant."""
        trouble = None
        if found := self._ending.find(events):
            events, trouble = events[: found[0]], found[1]
        if self._transcript and (event := find_error(events)):
            error = ProxyError.refused(peer, status_of(event.payload), event.payload)
            # An engine says 500. A higher code is a DP proxy's, which has lost its rank.
            if error.status >= 500:
                error.cause = Cause.FAILED if error.status == 500 else Cause.DIED
            return events[: event.start], error
        return events, trouble
