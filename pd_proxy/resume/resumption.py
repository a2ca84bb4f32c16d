"""One stream's way from a cut to the leg that continues it."""

from typing import NamedTuple

from pd_proxy.resume.continuation import continuation, last_events
from pd_proxy.resume.derender import Derenderer
from pd_proxy.resume.heap import HEAP
from pd_proxy.resume.last_ids import can_be_found, plan_from_text
from pd_proxy.resume.plan import (
    CannotResume,
    Original,
    Plan,
    check_grammar,
    plan_resume,
    up_to_last_shown,
)
from pd_proxy.resume.prompt_ids import PromptIds
from pd_proxy.resume.reasoning import ReasoningCount
from pd_proxy.resume.splice import BaseSplice, Splice
from pd_proxy.resume.tokenizer import NoText, Tokenizer
from pd_proxy.resume.transcript import Checkpoint, Transcript
from proxy_core.api.choices import stop_strings
from proxy_core.api.events import Event
from proxy_core.api.notes import Kind, ids_of
from proxy_core.family.questions import ANY_IDS
from proxy_core.http.body import RequestBody


class Rewind(NamedTuple):
    """A way to carry on from a cut."""

    checkpoint: Checkpoint
    plan: Plan
    original: RequestBody
    body: RequestBody  # that of the request which carries on


class Resumption:
    """Made at a stream's first cut. It keeps the plan from one cut to the next."""

    def __init__(self, original: Original, transcript: Transcript, tokenizer: Tokenizer) -> None:
        self._original, self._request = original, original.body
        self._transcript = transcript
        self._tokenizer = tokenizer
        self._planned: tuple[Checkpoint, Plan] | None = None

    async def missing_end(self) -> list[Event]:
        """If the reply has had its finish reason, return the events that should have followed."""
        checkpoint = self._transcript.checkpoint()
        if not (checkpoint and checkpoint.is_finished):
            return []
        stops = stop_strings(self._request)
        reasoning_tokens = await ReasoningCount(checkpoint.notes, stops, self._tokenizer).count()
        made = len(ids_of(checkpoint.notes))
        end = last_events(self._request, checkpoint, made, reasoning_tokens)
        return self._original.family.readers[self._original.route].events(end)

    async def prepare(self) -> Rewind:
        """Work out how to carry on from what the client has, and change nothing yet.

        Raises CannotResume.
        """
        if not (checkpoint := self._transcript.checkpoint()):
            if self._transcript.ids_come_last:
                raise CannotResume("its engine gives a chat's token ids only at the end")
            raise CannotResume("we do not have the token ids of all its output")
        plan = self._last_plan_if_current(checkpoint) or await self._plan(checkpoint)
        output = ids_of(plan.notes)
        if self._transcript.keeps_ids and len(output) < len(ids_of(checkpoint.notes)):
            raise CannotResume("the client has token ids whose text it has not had")
        body = continuation(self._original, checkpoint.prompt, output, plan.state)
        return Rewind(checkpoint, plan, self._request, body)

    async def may_abort(self) -> bool:
        """Where the ids come last, say whether all that can be known without them is well."""
        try:
            notes = up_to_last_shown(self._transcript.notes())
            state = notes[-1].kind if notes else Kind.NOTHING
            self._check_grammar(state)
            continuation(self._original, PromptIds(b"[]"), [], state)
            await self._tokenizer.text(ANY_IDS)
        except (ValueError, CannotResume, NoText):
            return False
        return self._transcript.is_open and can_be_found(notes)

    async def rewind(self) -> RequestBody:
        """Return the request that carries on from what the client has. Raises CannotResume."""
        rewind = await self.prepare()
        if (plan := rewind.plan).is_inside_call:
            await Derenderer(self._original, rewind.checkpoint, plan.notes, self._tokenizer).check()
        return self.carry_out(rewind)

    def carry_out(self, rewind: Rewind) -> RequestBody:
        self._transcript.rewind_to(rewind.plan.notes)
        self._planned = rewind.checkpoint, rewind.plan
        # Both last as long as the stream, and one copy of the prompt's ids is enough.
        for name, value in rewind.body.fields.items():
            if value is not self._request.raw(name):
                rewind.checkpoint.prompt.share_bytes_with(value)
        HEAP.note_freed(self._transcript.bytes_of_prompt_ids)
        return rewind.body

    def splice(self) -> BaseSplice:
        """Return a splice for a leg that was sent the request from `rewind`."""
        assert self._planned is not None
        return Splice(self._original, *self._planned, self._tokenizer)

    async def _plan(self, checkpoint: Checkpoint) -> Plan:
        if checkpoint.last_ids is None:
            return await plan_resume(checkpoint, self._original, self._tokenizer)
        plan = await plan_from_text(checkpoint.notes, checkpoint.last_ids, self._tokenizer)
        self._check_grammar(plan.state)  # an abort can come late
        return plan

    def _check_grammar(self, state: Kind) -> None:
        """The next engine would wait for the end of the reasoning before it constrains a call."""
        grammar = self._original.family.resumes.grammar_of(self._request)
        if state is not Kind.NOTHING:
            check_grammar(grammar, state, has_calls=state is Kind.CONTENT)

    def _last_plan_if_current(self, checkpoint: Checkpoint) -> Plan | None:
        """A leg that showed nothing leaves us where we were, with the same text owed."""
        if self._original.route.streams_ids:
            return None  # its ids are shown without any text
        if self._planned and len(up_to_last_shown(checkpoint.notes)) <= len(self._planned[1].notes):
            return self._planned[1]
        return None
