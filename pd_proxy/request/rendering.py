"""Having the engines turn a request on /v1/messages or /v1/responses into token ids."""

import asyncio
import logging
import random
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from pd_proxy.discovery.abilities import Abilities
from pd_proxy.discovery.resumable import ResumableRoutes
from pd_proxy.legs.headers import build_header
from pd_proxy.request.assignment import Assignment
from pd_proxy.request.context import RequestContext
from pd_proxy.request.prompt_ids import PromptIdRules
from pd_proxy.request.translation import Rendered, Translation
from pd_proxy.resume.prompt_ids import PromptIds
from proxy_core.api import CHAT
from proxy_core.api.route import Route
from proxy_core.endpoints.builds import are_alike
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import Cause, ProxyError
from proxy_core.family.probes import Ability
from proxy_core.family.translation import Translator, Untranslatable
from proxy_core.http.body import RequestBody
from proxy_core.http.messages import Reply
from proxy_core.http.patch import Patch
from proxy_core.upstream import Upstream
from registry import clock

log = logging.getLogger(__name__)

_TRIES = 2
_TIMEOUT = 5.0
_REST = 30.0
_SECONDS_PER_BYTE = 5e-6  # several times what tokenizing takes
_NO_FIELDS = RequestBody(b"{}")


@dataclass(frozen=True, kw_only=True)
class Renderer:
    """Does that for one deployment."""

    routes: ResumableRoutes
    abilities: Abilities
    upstream: Upstream
    rules: PromptIdRules
    # The engines that have let a request wait in vain.
    _rests_until: WeakKeyDictionary[Endpoint, float] = field(default_factory=WeakKeyDictionary)

    def plan(self, request: RequestContext) -> Translation | None:
        """Go by the request, and by what the engines have shown so far."""
        if not (translator := request.family.translators.get(request.route)):
            return None
        obstacle = self.routes.obstacle(request.route, request.model)
        if why_no_ids := obstacle.problem if obstacle else self.rules.why_never(request):
            return Translation(translator, None, wants_ids=False, why_not=why_no_ids)
        try:
            return Translation(translator, self._chat(request, translator), wants_ids=True)
        except Untranslatable as why:
            return Translation(translator, None, wants_ids=True, why_not=str(why))

    async def check(self, assignment: Assignment, translator: Translator) -> None:
        """Raise Untranslatable unless this attempt can make use of token ids."""
        request, version = assignment.request, assignment.build.version
        decoder, abilities = assignment.reservation.rank.endpoint, self.abilities
        if not (request.history.may_send_ids and request.family.probes.can_translate(version)):
            raise Untranslatable("its decoder is too old, or has refused its token ids")
        translator.check_ids(request.body, version)
        if not await abilities.takes_chat_ids(decoder):
            raise Untranslatable("its decoder has not shown that it takes a chat's token ids")
        if not (translator.RENDER_ROUTE or await abilities.has(decoder, Ability.IDS_IN_REPLY)):
            raise Untranslatable("its engines have not shown that they give its token ids")

    async def render(self, assignment: Assignment, route: Route) -> Reply:
        """Ask on a route that only renders. That takes no step, and so no slot."""
        exchange = assignment.exchange.on_route(route, assignment.exchange.body)
        timeout = _TIMEOUT + exchange.body.size * _SECONDS_PER_BYTE
        for endpoint in await self._renderers(assignment):
            patch = Patch(headers=build_header(endpoint, assignment.build))
            try:
                with await self.upstream.open(
                    random.choice(endpoint.ranks), exchange, patch
                ) as leg:
                    leg.set_deadline(timeout, f"did not answer on {route.path}")
                    reply = await leg.reply()
            except ProxyError as error:
                if error.cause is Cause.SILENT:
                    log.warning("%s, so it renders nothing for %g s", error, _REST)
                    self._rests_until[endpoint] = clock.now() + _REST
                continue
            # A bad request gets its refusal on its own route.
            if reply.head.status in (200, 400, 422):
                return reply
        raise Untranslatable("no engine rendered it to token ids")

    def read(self, assignment: Assignment, translator: Translator, reply: bytes) -> Rendered:
        try:
            rendering = translator.read_rendering(reply)
            tokens = len(PromptIds(memoryview(rendering.ids))) if rendering else 0
        except ValueError:
            tokens = 0
        if not (tokens and rendering):
            raise Untranslatable("an engine gave no token ids for it")
        return Rendered(rendering, tokens, assignment.build)

    def _chat(self, request: RequestContext, translator: Translator) -> RequestBody:
        """Return as much of it as the request alone decides."""
        if not (self.routes.may_resume and request.is_streamed):
            raise Untranslatable("it is not to be resumed")
        resumes, fields = request.family.resumes, translator.chat_fields(request.body)
        chat = _NO_FIELDS.changed(fields)
        if why := resumes.why_too_large(request.body) or resumes.why_not_resumable(CHAT, chat):
            raise Untranslatable(why)
        return chat

    async def _renderers(self, assignment: Assignment) -> list[Endpoint]:
        """Prefillers come first, because tokenizing would delay a decoder's streams."""
        abilities, build, now = self.abilities, assignment.build, clock.now()
        engines = [
            one
            for one in self.routes.engines(assignment.request.model)
            if abilities.may_have(one, Ability.RENDER)
            and self._rests_until.get(one, now) <= now
            and all(are_alike(build, other) for other in one.builds)
        ]
        random.shuffle(engines)
        engines.sort(key=lambda one: one.role != "prefill")
        chosen = engines[:_TRIES]
        if all(abilities.is_known_to_have(one, Ability.RENDER) for one in chosen):
            return chosen
        answers = await asyncio.gather(*(abilities.has(one, Ability.RENDER) for one in engines))
        return [one for one, can in zip(engines, answers, strict=True) if can][:_TRIES]
