"""The loop that retries and resumes a request until its client has a whole reply, or an error."""

from dataclasses import dataclass

from pd_proxy.admission.preemption import Preemptor
from pd_proxy.kv.release import Releaser, SpareKv
from pd_proxy.legs.failure import Failure
from pd_proxy.request.aborting import AbortingSuspension
from pd_proxy.request.attempt import Attempter
from pd_proxy.request.client_stream import ClientStream, StreamRules
from pd_proxy.request.context import Phase, RequestContext
from pd_proxy.request.occupancy import Occupancy
from pd_proxy.request.one_leg import OneLeg
from pd_proxy.request.recovery import Recovery
from pd_proxy.request.suspension import Suspension, SuspensionParts
from pd_proxy.resume.plan import CannotResume
from pd_proxy.resume.spacing import Spacing
from pd_proxy.resume.tokenizer import Tokenizers
from proxy_core.api.events import Ending
from proxy_core.errors import ProxyError, Reason, StartOver
from proxy_core.http.messages import Reply


@dataclass(frozen=True, kw_only=True)
class GenerationParts:
    """What a `Generation` uses of its deployment."""

    attempter: Attempter
    one_leg: OneLeg
    recovery: Recovery
    releaser: Releaser
    tokenizers: Tokenizers
    preemptor: Preemptor
    spacing: Spacing
    suspension: SuspensionParts
    stream_rules: StreamRules


class Generation:
    """Owns what outlasts one attempt: the client's stream, and any spare KV."""

    def __init__(self, parts: GenerationParts, request: RequestContext) -> None:
        self._parts, self._request = parts, request
        self._client = ClientStream(request, parts.stream_rules)
        is_resumable = self._client.may_be_resumed
        self._spare = SpareKv(parts.releaser)
        self._suspension = self._occupancy = None
        if is_resumable:
            ids_come_last = request.family.resumes.ids_come_last(request.route)
            kind = AbortingSuspension if ids_come_last else Suspension
            self._suspension = kind(parts.suspension, request, self._client)
        if is_resumable or parts.preemptor.is_on:
            self._occupancy = Occupancy(parts.preemptor, request, self._suspension)
        if parts.preemptor.is_on and parts.attempter.overtaking.is_outranked(request):
            can_suspend = is_resumable and not request.prompt.has_media
            if request.is_streamed and not can_suspend:
                request.constrain(request.constraints._replace(keeps_slot=True))

    async def run(self) -> Reply | Ending:
        request, parts, recovery = self._request, self._parts, self._parts.recovery
        try:
            while True:
                try:
                    if not request.route.generates:
                        return await parts.one_leg.attempt(request)
                    return await parts.attempter.attempt(
                        request, self._client, self._spare, self._occupancy
                    )
                except Failure as error:
                    failure = error.drop_traceback()
                except StartOver as start_over:
                    recovery.start_over(request, start_over.reason)
                    if self._suspension and start_over.reason is Reason.SUSPENSION:
                        await self._suspension.until_ready()
                    elif start_over.reason is Reason.DISPLACED:
                        self._spare.release()  # it may have a long wait
                    continue
                except ProxyError as error:
                    return request.history.give_up(error, request.has_streamed)
                if request.phase is not Phase.RELAY:
                    goes_on = await recovery.may_retry(request, failure)
                elif await self._finish_if_complete(failure):
                    return Ending.DONE
                else:
                    goes_on = await recovery.may_resume(request, failure, self._rewind)
                if not goes_on:
                    return request.history.give_up(failure, request.has_streamed)
        finally:
            if self._suspension:
                self._suspension.close()
            self._spare.release()

    async def _finish_if_complete(self, cut: Failure) -> bool:
        """If the reply has had its finish reason, write the rest ourselves."""
        await self._parts.spacing.before_planning()
        self._parts.recovery.check_pause(self._request, cut)
        resumption = self._client.resumption(self._parts.tokenizers.of(self._request.model))
        if not (resumption and (end := await resumption.missing_end())):
            return False
        self._client.write_end(end)
        await self._parts.recovery.blame(self._request, cut)
        return True

    async def _rewind(self, cut: Failure) -> bool:
        """Make the next attempt carry on from what the client has. Return False if it cannot."""
        request = self._request
        if not (resumption := self._client.resumption(self._parts.tokenizers.of(request.model))):
            return False
        try:
            # Some engines would take the ids, and go on without the pictures.
            if request.prompt.has_media:
                raise CannotResume("token ids cannot stand for its media")
            request.continue_with(await resumption.rewind())
        except CannotResume as why:
            message = f"the stream cannot be resumed, since {why}: {cut}"
            raise ProxyError(cut.status, message) from None
        return True
