"""One stream's way from a cut to the leg that continues it."""

from typing import NamedTuple

from pd_proxy.resume.continuation import continuation, last_events
from pd_proxy.resume.derender import Derenderer
from pd_proxy.resume.plan import CannotResume, Plan, plan_resume, up_to_last_shown
from pd_proxy.resume.reasoning import ReasoningCount
from pd_proxy.resume.splice import Splice
from pd_proxy.resume.tokenizer import Tokenizer
from pd_proxy.resume.transcript import Checkpoint, Transcript
from proxy_core.api.choices import stop_strings
from proxy_core.api.route import Route
from proxy_core.http.body import RequestBody
from proxy_core.vllm.token_ids import ids_of


class Rewind(NamedTuple):
    """A way to carry on from a cut."""

    checkpoint: Checkpoint
    plan: Plan
    body: RequestBody


class Resumption:
    """Made at a stream's first cut. It keeps the plan from one cut to the next."""

    def __init__(
        self, route: Route, request: RequestBody, transcript: Transcript, tokenizer: Tokenizer
    ) -> None:
        self._route, self._request = route, request
        self._transcript = transcript
        self._tokenizer = tokenizer
        self._planned: tuple[Checkpoint, Plan] | None = None

    async def missing_end(self) -> bytes:
        """If the reply has had its finish reason, return the events that should have followed."""
        checkpoint = self._transcript.checkpoint()
        if not (checkpoint and checkpoint.is_finished):
            return b""
        stops = stop_strings(self._request)
        reasoning_tokens = await ReasoningCount(checkpoint.notes, stops, self._tokenizer).count()
        made = len(ids_of(checkpoint.notes))
        return last_events(self._request, checkpoint, made, reasoning_tokens)

    async def prepare(self) -> Rewind:
        """Work out how to carry on from what the client has, and change nothing yet.

        Raises CannotResume.
        """
        if not (checkpoint := self._transcript.checkpoint()):
            raise CannotResume("we do not have the token ids of all its output")
        plan = self._last_plan_if_current(checkpoint) or await plan_resume(
            checkpoint, self._route, self._request, self._tokenizer
        )
        output = ids_of(plan.notes)
        if self._transcript.keeps_ids and len(output) < len(ids_of(checkpoint.notes)):
            raise CannotResume("the client has token ids whose text it has not had")
        body = continuation(self._route, self._request, checkpoint.prompt, output)
        return Rewind(checkpoint, plan, body)

    async def rewind(self) -> RequestBody:
        """Return the request that carries on from what the client has. Raises CannotResume."""
        checkpoint, plan, _ = rewind = await self.prepare()
        if plan.is_inside_call:
            await Derenderer(self._request, checkpoint, plan.notes, self._tokenizer).check()
        return self.carry_out(rewind)

    def carry_out(self, rewind: Rewind) -> RequestBody:
        self._transcript.rewind_to(rewind.plan.notes)
        self._planned = rewind.checkpoint, rewind.plan
        return rewind.body

    def splice(self) -> Splice:
        """Return a splice for a leg that was sent the request from `rewind`."""
        assert self._planned is not None
        return Splice(self._route, self._request, *self._planned, self._tokenizer)

    def _last_plan_if_current(self, checkpoint: Checkpoint) -> Plan | None:
        """A leg that showed nothing leaves us where we were, with the same text owed."""
        if self._planned and len(up_to_last_shown(checkpoint.notes)) <= len(self._planned[1].notes):
            return self._planned[1]
        return None
