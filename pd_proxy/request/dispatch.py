"""Where a request enters a deployment: it is checked, and then run whole or in parts."""

import asyncio
import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec

from pd_proxy.admission.claim import Claim
from pd_proxy.admission.gate import Gate, Held, Passage
from pd_proxy.connectors.base import Connector
from pd_proxy.discovery.catalog import Catalog
from pd_proxy.discovery.questions import TIMEOUT, own_exchange
from pd_proxy.filters.base import Filter, filtered
from pd_proxy.kv.release import SpareKv
from pd_proxy.request.client_stream import ClientStream, StreamRules
from pd_proxy.request.context import RequestContext
from pd_proxy.request.filters import filtered_reply, filters_for
from pd_proxy.request.generation import Generation, GenerationParts
from pd_proxy.request.handoff_choice import HandoffChooser
from pd_proxy.request.history import History
from pd_proxy.request.open_requests import OpenRequests
from pd_proxy.request.reserving import OtherFamily, Reserver
from pd_proxy.request.retry_policy import Budget, RetryLimits
from pd_proxy.scheduling.matching import Constraints, has_weights
from pd_proxy.splitting.bond import Bond
from pd_proxy.splitting.parts import Part, split
from pd_proxy.splitting.split_request import SplitRequest
from proxy_core.api import COMPLETIONS
from proxy_core.api.events import Ending
from proxy_core.api.route import Route
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import ProxyError
from proxy_core.family import EngineFamily
from proxy_core.http.body import NULL
from proxy_core.http.messages import Reply
from proxy_core.observe.timeline import PAUSED, Decision
from proxy_core.relay.outlet import Outlet
from proxy_core.relay.stream import ParsedReply
from registry import clock

_NO_MODEL = (NULL, msgspec.Raw(b'""'))


@dataclass(frozen=True, kw_only=True)
class Dispatcher:
    """Serves one deployment's requests, under one configuration."""

    connector: Connector
    catalog: Catalog
    gate: Gate
    open_requests: OpenRequests
    generation: GenerationParts
    handoffs: HandoffChooser
    reserver: Reserver
    retry_limits: RetryLimits
    retry_budget: Budget
    queue_size: int

    async def serve(self, request: RequestContext) -> Reply | Ending | None:
        """Return None if the request must choose a deployment anew, as it must after a pause."""
        # A request that has been let in once is not turned away for lack of room.
        room = math.inf if request.was_held else self.queue_size
        self.open_requests.add(request)
        try:
            if not self.gate.is_closed:
                with contextlib.suppress(Held):
                    return await self._serve(request)
                room = math.inf
            await self._hold(request, room)
            return None
        except OtherFamily:
            request.forget_work()
            return None
        finally:
            self.open_requests.remove(request)

    async def _serve(self, request: RequestContext) -> Reply | Ending:
        route, catalog, family = request.route, self.catalog, self.reserver.decoders.pool.family
        exchange = request.exchange.with_body(family.requests.without_transfer_params(request.body))
        model = catalog.model_for(request.model_name)
        if not model and exchange.body.raw("model") in _NO_MODEL:
            model = catalog.default_model(route)
        if model != request.model_name:
            request.timeline.note_model(model)
            exchange = exchange.with_body(exchange.body.changed({"model": model}))
        request.change(exchange)
        self._route(request, model := catalog.routed_as(model), family)
        if request.passage.adapter is None:
            await self.gate.adapters.until_agreed(request.body.model)
            raise Held
        if not route.generates:
            return await Generation(self.generation, request).run()
        family.requests.check(route, request.body, lambda: catalog.max_model_len(model))
        if self.handoffs.must_try_connector(request):
            await self._try_connector(model)
        if self.handoffs.must_split(request):
            return await self._split(request)
        request.translate_by(self.handoffs.renderer.plan(request))
        return await Generation(self.generation, request).run()

    def constraints_for(self, route: Route, model: str) -> Constraints:
        """Return those of a request's first attempt."""
        return Constraints(
            model,
            needs_prefiller=route.generates and self.handoffs.needs_prefillers,
            decoder_can_prefill=self.connector.decoder_can_prefill,
        )

    def _route(self, request: RequestContext, model: str, family: EngineFamily) -> None:
        limits, constraints = self.retry_limits, self.constraints_for(request.route, model)
        if request.earlier_failures:
            limits = replace(limits, attempts=max(1, limits.attempts - request.earlier_failures))
        history = History(limits, request.timeline)
        # An adapter may be routed as its parent, so only the body has its name.
        passage = Passage(self.gate, request.body.model)
        request.route_to(family, passage, constraints, history)
        # Every request adds to the budget from which retries are paid.
        self.retry_budget.earn()

    async def _hold(self, request: RequestContext, room: float) -> None:
        pause = request.timeline.begin(PAUSED)
        request.hold()
        try:
            await self.gate.wait(request.claim, room)
        finally:
            request.timeline.end(pause)

    async def _split(self, request: RequestContext) -> Reply | Ending:
        """The parts keep to one set of weights, so only the whole request can try another."""
        has_one_prompt = request.sequences.prompts == 1
        try:
            result = await self._run_parts(request, bond := Bond(has_one_prompt))
        except ProxyError as error:
            if not self._avoid_weights(request, bond, error.status):
                raise
        else:
            status = result.head.status if isinstance(result, Reply) else 200
            if not self._avoid_weights(request, bond, status):
                return result
        return await self._run_parts(request, Bond(has_one_prompt))

    def _avoid_weights(self, request: RequestContext, bond: Bond, status: int) -> bool:
        """Return True if the parts have failed, and the request can begin anew with others."""
        if status < 500 or request.has_streamed or self.retry_limits.attempts == 1:
            return False
        decoders = self.reserver.decoders.pool.serving(request.model)
        alike = frozenset(one for one in decoders if not bond.build or has_weights(one, bond.build))
        if len(alike) == len(decoders):
            return False
        request.timeline.note(Decision.RETRIED, f"a part got {status} from its first weights")
        request.constrain(request.constraints._replace(avoid=alike))
        request.forget_work()
        return True

    async def _run_parts(self, request: RequestContext, bond: Bond) -> Reply | Ending:
        async def run_part(part: Part, merge: Filter) -> Reply | Ending:
            if part.index:
                await bond.may_follow.wait()
            # A list may have had a value for each part, with fields of its own.
            body = request.family.requests.without_transfer_params(part.body)
            self._route(context := request.part(body, merge, bond), request.model, request.family)
            context.constrain(request.constraints)
            if part.index:
                context.keep_to_weights()
            if not part.is_first_sample:
                context.work.note_further_sample()
            # The workers take the parts in order, so the last index is the last to begin.
            request.passage.note_parts_to_come(part.index < part.of - 1)
            try:
                return await Generation(self.generation, context).run()
            finally:
                request.note_part_ended(context)

        request.claim.note_split(request.sequences.count)
        queues, reader = self.reserver, request.family.readers[request.route]
        slots = min(queues.prefillers.slots(request.model), queues.decoders.slots(request.model))
        whole = SplitRequest(run_part, reader)
        try:
            result = await whole.run(split(request.route, request.body, request.sequences), slots)
        except ProxyError:
            # A pause has come between its parts. Unless the client has had output, it begins anew.
            if request.has_streamed or (request.passage.may_resume and not self.gate.is_suspected):
                raise
            raise Held from None
        finally:
            request.passage.note_parts_to_come(False)
        if result is Ending.DONE:
            request.outlet.write(filtered(filters_for(request), whole.last_events()))
        return filtered_reply(request, result) if isinstance(result, ParsedReply) else result

    async def complete(self, model: str, fields: Mapping[str, object], ranks: list[Rank]) -> None:
        """Send a small request of our own the whole way, on these ranks. Raises ProxyError.

        It makes a single attempt, which counts against no member if it fails.
        """
        exchange = own_exchange(COMPLETIONS, model, fields)
        request = RequestContext(exchange, Outlet(None), Claim(since=clock.now()), ranks)
        self._route(request, model, self.reserver.decoders.pool.family)
        client, spare = ClientStream(request, StreamRules()), SpareKv(self.generation.releaser)
        self.open_requests.add(request)
        try:
            async with asyncio.timeout(TIMEOUT):
                await self.generation.attempter.attempt(request, client, spare)
        except TimeoutError:
            raise ProxyError(504, f"there was no reply in {TIMEOUT:g} s") from None
        except Held:
            raise ProxyError(503, "the engines are being paused") from None
        finally:
            self.open_requests.remove(request)
            request.close()
            spare.release()

    async def _try_connector(self, model: str) -> None:
        """See whether a hand-off goes as --connector says, before a request does without one.

        If the engines have another connector, their decoders may be unable to prefill.
        """
        reserver = self.reserver
        # The last in turn, so that round-robin goes on as it would have.
        decoder = next(reversed(reserver.decoders.pool.eligible_ranks(model)), None)
        if not (decoder and (prefiller := reserver.matching.partner_of(decoder, model))):
            return

        async def hand_off() -> None:
            with contextlib.suppress(ProxyError):
                await self.complete(model, COMPLETIONS.smallest_request, [prefiller, decoder])

        await reserver.abilities.find_out(decoder.endpoint, self.connector, hand_off)
