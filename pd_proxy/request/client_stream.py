"""The one stream that a client sees, which several decode legs may feed in turn."""

from pd_proxy.filters.base import filtered
from pd_proxy.filters.call_buffer import CallBuffer
from pd_proxy.filters.withholding import Withholding
from pd_proxy.request.context import RequestContext
from pd_proxy.request.filters import filters_for
from pd_proxy.request.leg_relay import LegRelay
from pd_proxy.request.usage import PromptUsage
from pd_proxy.resume.plan import Original
from pd_proxy.resume.resumption import Resumption
from pd_proxy.resume.tokenizer import Tokenizer
from pd_proxy.resume.transcript import Transcript, has_ids
from proxy_core.api.events import Ending, Event
from proxy_core.http.field_values import is_true
from proxy_core.relay.stream import Stream
from registry.messages import Build


class ClientStream:
    """What outlasts a leg: the transcript of what the client has had, and the plan to go on."""

    transcript: Transcript | None = None  # if the stream can be resumed
    leg: LegRelay | None = None  # the one that is feeding it now
    _resumption: Resumption | None = None
    _usage: PromptUsage  # that of the first leg, since later ones have a longer prompt

    def __init__(self, request: RequestContext, is_resumable: bool, buffers_calls: bool) -> None:
        self._request = request
        self._buffers_calls = buffers_calls and request.route.has_parsers
        if is_resumable:
            self.transcript = Transcript(
                is_true(request.body, request.family.requests.RETURN_TOKEN_IDS)
            )

    @property
    def takes_notes_from_node(self) -> bool:
        """Whether a DP proxy may hide the next leg's token ids for us, and send notes of them."""
        transcript = self.transcript
        return bool(transcript and not (transcript.keeps_ids or self._request.has_streamed))

    async def relay(self, stream: Stream, usage: PromptUsage, build: Build) -> Ending:
        request, leg, resumption = self._request, stream.leg, self._resumption
        if not request.has_streamed:
            self._usage = usage
            if self.transcript and not has_ids(stream.opening):
                self.transcript = None
            request.work.keep(self.transcript)
        withholding = call_buffer = None
        if transcript := self.transcript:
            withholding = Withholding()
            call_buffer = CallBuffer(leg.check_size) if self._buffers_calls else None
            if not self.takes_notes_from_node:
                leg.sift_here()
        filters = filters_for(request, withholding, call_buffer, transcript, self._usage)
        request.begin_relay(build)
        self.leg = LegRelay(request, stream, filters, transcript, withholding)
        try:
            return await self.leg.run(resumption)
        finally:
            self.leg = None

    def resumption(self, tokenizer: Tokenizer) -> Resumption | None:
        """Call this at the first cut, before the request is changed to carry on."""
        if self.transcript and not self._resumption:
            original = Original(self._request.route, self._request.body, self._request.family)
            self._resumption = Resumption(original, self.transcript, tokenizer)
        return self._resumption

    def write_end(self, events: list[Event]) -> None:
        """Write the last events of a reply whose leg was cut after its finish reason."""
        filters = filters_for(self._request, prompt_usage=self._usage)
        if events := filtered(filters, events):
            self._request.outlet.write(events)
