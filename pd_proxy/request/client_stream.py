"""The one stream that a client sees, which several decode legs may feed in turn."""

from typing import NamedTuple

from pd_proxy.filters.base import Filter, filtered
from pd_proxy.filters.call_buffer import CallBuffer
from pd_proxy.filters.withholding import Withholding
from pd_proxy.filters.writing import Writing
from pd_proxy.request.context import RequestContext
from pd_proxy.request.filters import filters_for
from pd_proxy.request.leg_relay import LegRelay
from pd_proxy.request.usage import PromptUsage
from pd_proxy.resume.kinds import new_resumption, new_transcript
from pd_proxy.resume.plan import Original
from pd_proxy.resume.resumption import Resumption
from pd_proxy.resume.tokenizer import Tokenizer
from pd_proxy.resume.transcript import Transcript
from proxy_core.api.events import Ending, Event
from proxy_core.errors import ProxyError
from proxy_core.family.resumes import Grammar
from proxy_core.family.translation import Writer
from proxy_core.observe.timeline import Decision
from proxy_core.relay.stream import Stream
from registry.messages import Build


class StreamRules(NamedTuple):
    """The settings that concern a client's stream."""

    may_resume: bool = False
    holds_tool_calls: bool = False  # all of them, until they are whole
    max_call_size: int = 0


class ClientStream:
    """What outlasts a leg: the transcript of what the client has had, and the plan to go on."""

    transcript: Transcript | None = None  # if the stream can be resumed
    leg: LegRelay | None = None  # the one that is feeding it now
    leg_id = ""  # its id in the engine
    _resumption: Resumption | None = None
    _filters: list[Filter]  # from the first output on

    def __init__(self, request: RequestContext, rules: StreamRules) -> None:
        self._request, self._rules = request, rules
        self._withholding = Withholding()
        self.follow_route(None)

    def follow_route(self, writer: Writer | None) -> None:
        """Get ready for the request's route, before any output. A `writer` makes it a chat."""
        request, family = self._request, self._request.family
        self._writer, self.transcript = writer, None
        may_resume = self._rules.may_resume and request.is_streamed and request.sequences.is_one
        if writer or (may_resume and family.resumes.is_resumable(request.route, request.body)):
            self.transcript = new_transcript(Original(request.route, request.body, family))

    @property
    def opens_with_ids(self) -> bool:
        return bool(self.transcript and not self.transcript.ids_come_last)

    @property
    def may_be_resumed(self) -> bool:
        translation = self._request.translation
        return bool(self.transcript or (translation and translation.chat))

    @property
    def takes_notes_from_node(self) -> bool:
        """Whether a DP proxy may hide the next leg's token ids for us, and send notes of them."""
        transcript = self.transcript
        return bool(transcript and not (transcript.keeps_ids or self._request.has_streamed))

    async def relay(self, stream: Stream, usage: PromptUsage, build: Build, leg_id: str) -> Ending:
        request, self.leg_id = self._request, leg_id
        if not request.has_streamed:
            self._begin(stream, usage)
        if self.transcript and not self.takes_notes_from_node:
            stream.leg.sift_here()
        request.begin_relay(build)
        self.leg = LegRelay(
            request, stream, self._filters, self.transcript, self._withholding, self._writer
        )
        try:
            ending = await self.leg.run(self._resumption)
        except ProxyError:
            for one in self._filters:
                one.on_cut()
            raise
        finally:
            self.leg = None
        if ending is Ending.ERROR:
            request.timeline.note(Decision.NOT_RESUMED, why_not_resumable(request))
        return ending

    def resumption(self, tokenizer: Tokenizer) -> Resumption | None:
        """Call this at the first cut, before the request is changed to carry on."""
        if self.transcript and not self._resumption:
            original = Original(self._request.route, self._request.body, self._request.family)
            self._resumption = new_resumption(original, self.transcript, tokenizer)
        return self._resumption

    def write_end(self, events: list[Event]) -> None:
        """Write the last events of a reply whose leg was cut after its finish reason."""
        if events := filtered(self._filters, events):
            self._request.outlet.write(events)

    def _begin(self, stream: Stream, usage: PromptUsage) -> None:
        """`usage` is that of the first leg, since later ones have a longer prompt."""
        if self.transcript and not self.transcript.has_ids(stream.opening):
            self.transcript = None
        request, transcript = self._request, self.transcript
        request.work.keep(transcript)
        holds_calls, writing = self._rules.holds_tool_calls, None
        if self._writer:
            writing = Writing(self._writer, request.family.readers[request.prompt.route])
            # A call that a grammar constrains can be resumed only from before its start.
            holds_calls |= request.family.resumes.grammar_of(request.body) is not Grammar.NOTHING
        holds_calls = bool(holds_calls and transcript and request.route.has_parsers)
        call_buffer = CallBuffer(self._rules.max_call_size) if holds_calls else None
        self._filters = filters_for(
            request, self._withholding, call_buffer, transcript, writing, usage
        )


def why_not_resumable(request: RequestContext) -> str:
    """Say why a stream has no transcript."""
    if not request.history.limits.resumes:
        return "--max-resumes is 0"
    if not request.sequences.is_one:
        return "it has several sequences"
    if request.translation and request.route is request.prompt.route:
        return request.translation.why_not
    why = request.family.resumes.why_not_resumable(request.route, request.body)
    return why or "its decoder sent no token ids"
