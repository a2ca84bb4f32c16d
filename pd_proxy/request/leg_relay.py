"""Relaying one decode leg to the client."""

from collections.abc import Callable

from pd_proxy.filters.base import Filter, filtered
from pd_proxy.filters.withholding import Withholding
from pd_proxy.request.context import RequestContext
from pd_proxy.request.validation import StreamValidator
from pd_proxy.resume.plan import CannotResume
from pd_proxy.resume.resumption import Resumption
from pd_proxy.resume.transcript import Transcript
from proxy_core.api.events import Abort, Ending, Event
from proxy_core.api.reader import Sift
from proxy_core.errors import Cause, ProxyError, Reason, StartOver
from proxy_core.family.translation import Writer
from proxy_core.relay.lane import Lane
from proxy_core.relay.stream import Stream


class LegRelay:
    """Checks one leg's events, passes them through the filters, and writes them to the client."""

    _lane: Lane | None = None
    _interruption: ProxyError | None = None
    _on_aborted: Callable[[], None] | None = None
    _is_aborted = False

    def __init__(
        self,
        request: RequestContext,
        stream: Stream,
        filters: list[Filter],
        transcript: Transcript | None,
        withholding: Withholding,
        writer: Writer | None,
    ) -> None:
        self._outlet, self._stream, self._leg = request.outlet, stream, stream.leg
        self._validator = StreamValidator(request, stream.leg.peer)
        self._filters, self._transcript, self._withholding = filters, transcript, withholding
        self._refusals, self._writer = request.family.refusals, writer

    async def run(self, resumption: Resumption | None) -> Ending:
        outlet, leg, transcript = self._outlet, self._leg, self._transcript
        # A writer makes its events from the notes, so nothing need be hidden in the engine's.
        hides_ids = not (self._writer or (transcript and transcript.keeps_ids))
        sift = leg.reader.sift_for(bool(transcript), hides_ids)
        outlet.begin(self._stream.head)
        outlet.attach(leg)
        try:
            if resumption:
                ending = await self._splice(resumption, sift)
            else:
                self._lane = outlet.lane(sift, self._on_notes, self._writer)
                ending = await self._stream.pump(self._take)
            self.stop_withholding()  # before the check, since a filter may fail on those events
            if self._interruption:
                raise self._interruption
            return ending
        finally:
            self.stop_withholding()
            outlet.detach(leg)
            # These are cycles, which would keep the prompt in memory until a full GC.
            self._lane = self._interruption = self._on_aborted = None

    def withhold(self) -> bool:
        """Pass nothing more to the client for now. Return False if the leg cannot be cut."""
        if not self._transcript or self._leg.has_ended:
            return False
        self._leg.set_lane(None)
        self._withholding.begin()
        return True

    def stop_withholding(self) -> None:
        """Tokens take the lane again once the next event has come."""
        if not isinstance(self._interruption, StartOver):
            self._send(self._withholding.end())

    @property
    def is_worth_cutting(self) -> bool:
        """While we withhold: whether the reply goes on."""
        return not (self._leg.has_ended or self._withholding.has_the_end)

    def cut(self) -> None:
        """Drop the leg, and the events that are withheld."""
        self._interrupt(StartOver(Reason.SUSPENSION))

    def expect_abort(self, on_aborted: Callable[[], None] | None) -> None:
        """If the engine aborts the leg and gives its token ids, that is to be the cut."""
        self._on_aborted = on_aborted

    def _take(self, events: list[Event]) -> None:
        """The transport calls this with the events that have not taken the lane."""
        if self._interruption:
            return
        events, trouble = self._up_to_trouble(events)
        self._send(events)
        if trouble:
            self._interrupt(trouble)
        elif not self._interruption:
            self._leg.set_lane(self._open_lane())

    async def _splice(self, resumption: Resumption, sift: Sift) -> Ending:
        """A resumed leg's events must be rewritten, which can take a call to a tokenizer."""
        splice = resumption.splice()
        self._filters = [*self._filters, splice]
        self._lane = self._outlet.lane(splice.sift_before(sift), self._on_notes, self._writer)
        while not self._interruption:
            events = await self._stream.read(self._open_lane)
            if isinstance(events, Ending):
                return events
            events, trouble = self._up_to_trouble(events)
            try:
                self._send(await splice.adapt(events))
            except CannotResume as why:
                message = f"the stream was cut, and could not be resumed: {why}"
                raise ProxyError(502, message) from None
            del events  # they may have the prompt's token ids
            if splice.has_ended_reply:
                return Ending.DONE
            if trouble:
                self._interrupt(trouble)
                del trouble  # its traceback will have this frame, which would make a cycle
        return Ending.ERROR

    def _send(self, events: list[Event]) -> None:
        try:
            if events := filtered(self._filters, events):
                self._outlet.write(events)
        except Exception as error:
            self._end_for_filter(error)

    def _on_notes(self, notes: list[bytes]) -> None:
        try:
            for one in self._filters:
                one.on_notes(notes)
        except Exception as error:
            self._end_for_filter(error)

    def _end_for_filter(self, error: Exception) -> None:
        """This runs in a transport's callback, which would take an error for the engine's fault."""
        if self._transcript:
            self._transcript.spoil()
        ours = error if isinstance(error, ProxyError) else ProxyError.internal(error)
        self._interrupt(ours.with_traceback(None))

    def _open_lane(self) -> Lane | None:
        for one in self._filters:
            if one.needs_tokens:
                return None
        return None if self._validator.needs_tokens else self._lane

    def _interrupt(self, error: ProxyError) -> None:
        self._interruption = self._interruption or error
        self._leg.fail(error)

    def _up_to_trouble(self, events: list[Event]) -> tuple[list[Event], ProxyError | None]:
        """Return the events before any that the client must not see, and what that one meant."""
        if self._is_aborted:
            return [], self._after_abort(events)
        for at, event in enumerate(events):
            # A named `error` becomes our own last events, which are those that make clients retry.
            if event.is_error and (self._transcript or event.name == b"error"):
                return events[:at], self._failure_in(event)
            if error := self._validator.follow(event):
                self._is_aborted = bool(self._on_aborted and error.cause is Cause.DIED)
                return events[:at], self._after_abort(events[at:]) if self._is_aborted else error
        return events, None

    def _after_abort(self, events: list[Event]) -> ProxyError | None:
        assert self._transcript is not None
        for event in events:
            if self._on_aborted and event.parsed and (ids := event.parsed.last_ids()):
                self._transcript.note_last_ids(ids)
                self._on_aborted()
                return StartOver(Reason.SUSPENSION)
            if event.is_last or event.is_error:
                return Abort.ABORTED.error(self._leg.peer)
        return None

    def _failure_in(self, event: Event) -> ProxyError:
        status = self._refusals.status_of(said := event.payload)
        error = ProxyError.refused(self._leg.peer, status, said)
        error.of_kind(self._refusals.kind_of(status, said))
        if error.status < 500:
            return error
        # An engine says 500. A higher code is a DP proxy's, which has lost its rank.
        return error.correct_cause(Cause.FAILED if error.status == 500 else Cause.DIED)
