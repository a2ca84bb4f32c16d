"""The loop that retries and resumes a request until its client has a whole reply, or an error."""

from pd_proxy.admission.pause import Held
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.kv.release import SpareKv
from pd_proxy.legs.failure import Failure
from pd_proxy.request.attempt import Attempt
from pd_proxy.request.bill import Caller
from pd_proxy.request.client_stream import ClientStream
from pd_proxy.request.one_leg import tokenizer_of
from pd_proxy.request.retries import Retries
from pd_proxy.request.suspension import Suspension
from pd_proxy.resume.plan import CannotResume
from pd_proxy.tenancy.tally import NOTHING, Count, Counts
from proxy_core.api.events import Ending
from proxy_core.api.prompt import Prompt
from proxy_core.api.route import Sequences
from proxy_core.errors import ProxyError, StartOver
from proxy_core.exchange.exchange import Exchange
from proxy_core.http.body import RequestBody
from proxy_core.http.messages import Reply
from proxy_core.relay.sink import StreamSink
from proxy_core.vllm.resumes import is_resumable

_PAUSED = "the stream is not resumed, since a pause may have changed the weights"


class Generation:
    """Owns what outlasts one attempt: the client's stream, the retry counts and any spare KV."""

    def __init__(
        self,
        deployment: Deployment,
        caller: Caller,
        exchange: Exchange,
        model: str,
        sequences: Sequences,
        sink: StreamSink,
    ) -> None:
        self._deployment = deployment
        self._exchange = exchange  # after a cut, the request that carries on from there
        self._sequences = sequences
        may_resume = deployment.retry_limits.resumes > 0 or deployment.settings.preempt
        resumable = may_resume and sequences.is_one and is_resumable(exchange.route, exchange.body)
        self._client = ClientStream(
            exchange, sink, resumable, sequences.is_one, deployment.settings.hold_tool_calls
        )
        self._retries = Retries(deployment, exchange, model, caller.claim, caller.is_private)
        self._spare = SpareKv(deployment.releaser)
        self._gate = deployment.state.gate
        self._pauses_before = self._gate.closings  # those before the attempt that began the stream
        self._suspension = None
        if resumable:
            self._suspension = Suspension(
                deployment, exchange, self._client, self._retries, caller.claim.priority
            )
        self._tally, self._pays_for_prompt = caller.tally, caller.pays_for_prompt
        self._seen: Counts | None = None
        self._legs_seen = 0

    async def run(self) -> Reply | Ending:
        client, retries = self._client, self._retries
        is_whole = False
        try:
            while True:
                legs_before = client.legs_relayed
                try:
                    self._check_for_pause()
                    result = await self._attempt()
                    is_whole = result is not Ending.ERROR
                    return result
                except Failure as error:
                    failure = error.drop_traceback()
                except StartOver:
                    await self._start_over()
                    continue
                except ProxyError as error:
                    return retries.give_up(error, has_streamed=client.legs_relayed > 0)
                if client.legs_relayed == legs_before:
                    goes_on = await retries.may_retry(failure)
                elif self._gate.closings != self._pauses_before:
                    raise ProxyError(503, f"{_PAUSED}: {failure}")
                elif await client.finish_if_complete(
                    tokenizer_of(self._deployment, retries.need.model)
                ):
                    await retries.blame(failure)
                    return Ending.DONE
                else:
                    goes_on = await retries.may_resume(failure, self._rewind)
                if not goes_on:
                    return retries.give_up(failure, has_streamed=client.legs_relayed > 0)
        finally:
            self._report(is_whole)
            if self._suspension:
                self._suspension.close()
            client.close()
            self._spare.release()

    def _check_for_pause(self) -> None:
        if self._client.legs_relayed:
            if self._gate.closings != self._pauses_before:
                raise ProxyError(503, f"{_PAUSED}: it was cut")
            return
        if self._gate.is_closed:
            self._seen = None
            raise Held
        self._pauses_before = self._gate.closings

    async def _attempt(self) -> Reply | Ending:
        parts = self._client, self._retries, self._spare, self._suspension
        attempt = Attempt(self._deployment, self._exchange, self._sequences, *parts)
        try:
            return await attempt.run()
        finally:
            if self._tally and (counts := attempt.counts()):
                self._add(counts)

    async def _start_over(self) -> None:
        suspension = self._suspension
        if suspension and (continuation := await suspension.continuation()):
            self._continue_with(continuation)
        else:
            self._retries.start_over()

    def _add(self, counts: Counts) -> None:
        """A retry takes the place of the attempt before it. A resume only adds to the output."""
        seen, legs = self._seen, self._client.legs_relayed
        if not (seen and self._legs_seen):
            self._seen = counts
        elif legs > self._legs_seen:
            made = seen.completion_tokens.tokens + counts.completion_tokens.tokens
            self._seen = seen._replace(completion_tokens=Count(made, False))
        self._legs_seen = legs

    def _report(self, is_whole: bool) -> None:
        if not (self._tally and (seen := self._seen)):
            return
        # A whole reply brings its own usage, which spares us reading all the ids.
        if not is_whole and self._legs_seen and (ids := self._client.token_counts()):
            seen = Counts(Count(ids[0], True), seen.cached_tokens, Count(ids[1], True))
        if not self._pays_for_prompt:
            seen = NOTHING._replace(completion_tokens=seen.completion_tokens)
        self._tally.note_seen(seen, self._legs_seen > 0, was_resumed=self._legs_seen > 1)

    async def _rewind(self, cut: Failure) -> bool:
        """Make the next attempt carry on from what the client has. Return False if it cannot."""
        try:
            # Some engines would take the ids, and go on without the pictures.
            has_ids = self._client.wants_token_ids
            if has_ids and Prompt(self._exchange.route, self._exchange.body).has_media:
                raise CannotResume("token ids cannot stand for its media")
            continuation = await self._client.rewind()
        except CannotResume as why:
            raise ProxyError(
                cut.status, f"the stream cannot be resumed, since {why}: {cut}"
            ) from None
        if continuation:
            self._continue_with(continuation)
        return continuation is not None

    def _continue_with(self, body: RequestBody) -> None:
        self._exchange = self._exchange.with_body(body)
        self._retries.requirements.note_continuation()
