"""The hand-off of a request on /v1/messages or /v1/responses, whose decode leg may be a chat.

It wraps the hand-off that the attempt would have had anyway:

1. Get the prompt's token ids: from a render route, or else in the reply to the prefill. A decoder
   that prefills for itself is sent that one-token request, and then has the prompt cached.
2. The prefill keeps the request's own route, so it has the right prompt whatever it makes of ids.
3. The decode leg is a chat with those ids. If that cannot be, it keeps its route and gets the ids.
4. The chat's first event must repeat the ids. Otherwise the engine is answering the placeholder.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import msgspec

from pd_proxy.connectors.base import Connector
from pd_proxy.legs.failure import refusal_in
from pd_proxy.request.assignment import Assignment
from pd_proxy.request.decode import Decode
from pd_proxy.request.handoff import Handoff
from pd_proxy.request.prefill import OnReply
from pd_proxy.request.rendering import Renderer
from pd_proxy.request.translation import Rendered, Translation
from pd_proxy.resume.prompt_ids import are_same_ids
from proxy_core.api import CHAT
from proxy_core.api.events import Event
from proxy_core.endpoints.builds import are_alike
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import Cause, ProxyError, Reason, StartOver
from proxy_core.exchange.exchange import Exchange
from proxy_core.family.probes import Ability
from proxy_core.family.requests import CACHE_SALT, RETURN_TOKEN_IDS, Json
from proxy_core.family.translation import Untranslatable
from proxy_core.http.messages import Reply
from proxy_core.http.patch import Patch
from proxy_core.relay.stream import Stream

NewHandoff = Callable[[Assignment, OnReply | None], Handoff]


class TranslatedHandoff(Handoff):
    """For an attempt whose client has had no output yet."""

    _inner: Handoff | None = None
    _sent_ids: msgspec.Raw | None = None  # in a chat

    def __init__(
        self,
        renderer: Renderer,
        assignment: Assignment,
        decode: Decode,
        new_handoff: NewHandoff,
        has_prefiller: bool,
        is_outranked: bool,
    ) -> None:
        """With `is_outranked`, it must give way to higher priorities."""
        self._is_outranked = is_outranked
        assert assignment.request.translation is not None
        self._translation: Translation = assignment.request.translation
        self._renderer, self._assignment, self._decode = renderer, assignment, decode
        self._new_handoff, self._has_prefiller = new_handoff, has_prefiller
        self._request, self._own = assignment.request, assignment.request.exchange

    async def prefill(self) -> Patch:
        translation, assignment = self._translation, self._assignment
        if translation.rendered and not are_alike(translation.rendered.build, assignment.build):
            translation.keep(None)
        exchange, on_reply, may_use_ids = assignment.exchange, None, False
        with self._or_own_route():
            exchange, on_reply = await self._ask_for_ids()
            may_use_ids = True
        for_prefill = msgspec.structs.replace(assignment, exchange=exchange)
        self._inner = inner = self._new_handoff(for_prefill, on_reply).__enter__()
        patch = await inner.prefill()
        self.lease = inner.lease
        if not may_use_ids:
            return patch
        with self._or_own_route():
            rendered = self._usable_rendering()
            patch |= Patch(self._with_ids(rendered, patch.fields))
            await self._become_a_chat(rendered)
        return patch

    async def first_output(self) -> Reply | Stream:
        assert self._inner is not None
        output = await self._inner.first_output()
        if not (self._sent_ids and (refusal := refusal_in(output, self._decode.rank))):
            return output
        # Its own route may take it, or else will refuse it in the client's own words.
        if (status := refusal.head.status) in (400, 422):
            self._translation.give_up("its decoder refused it as a chat")
            raise StartOver(Reason.OWN_ROUTE)
        error = self._request.family.refusals.as_error(status, refusal.body)
        return Reply(refusal.head, self._own.route.error_body(error))

    async def settle(self, output: Reply | Stream) -> None:
        assert self._inner is not None
        opening = output.opening if isinstance(output, Stream) else []
        if self._sent_ids and not any(_has_ids(event, self._sent_ids) for event in opening):
            if self.lease:
                self._decode.forget_cache()  # it has our KV as the placeholder's
            self._renderer.abilities.note_lack(self._decode.rank.endpoint, Ability.CHAT_IDS)
            raise StartOver(Reason.OWN_ROUTE)
        await self._inner.settle(output)
        self._sent_ids = None
        self._translation.keep(None)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        request = self._request
        if not request.has_streamed and request.exchange is not self._own:
            request.change(self._own)
            self._decode.client.follow_route(None)
        # The prefill refers back to us, and the cycle would keep the prompt until a full GC.
        inner, self._inner = self._inner, None
        if inner:
            inner.__exit__(kind, error, trace)

    @contextlib.contextmanager
    def _or_own_route(self) -> Iterator[None]:
        request = self._request
        try:
            yield
        except Untranslatable as why:
            self._translation.note_own_route(str(why))
            # It was given its slot as a stream that can give way, and those may take every seat.
            if self._is_outranked and request.is_streamed and not request.constraints.keeps_slot:
                request.constrain(request.constraints._replace(keeps_slot=True))
                raise StartOver(Reason.OWN_ROUTE) from None

    def _usable_rendering(self) -> Rendered:
        if not (rendered := self._translation.rendered):
            raise Untranslatable("its prefill brought no token ids")
        size = len(rendered.rendering.ids)
        if not self._renderer.rules.can_send(self._assignment, size, rendered.tokens):
            raise Untranslatable("it is too long for its decoder")
        return rendered

    def _with_ids(self, rendered: Rendered, beside: Mapping[str, object]) -> Json:
        request = self._request
        request.history.note_ids_sent()
        return request.family.requests.prompt_as_ids(request.route, rendered.rendering.ids, beside)

    async def _ask_for_ids(self) -> tuple[Exchange, OnReply | None]:
        """Return what the prefill leg is to send, and what must see its reply."""
        renderer, assignment, translation = self._renderer, self._assignment, self._translation
        exchange, translator = assignment.exchange, translation.translator
        spares_work = self._has_prefiller and renderer.rules.is_long(assignment)
        if not (translation.chat or spares_work):
            raise Untranslatable(translation.why_not)
        await renderer.check(assignment, translator)
        if not translation.rendered:
            if translator.RENDER_ROUTE:
                reply = await renderer.render(assignment, translator.RENDER_ROUTE)
                translation.keep(renderer.read(assignment, translator, reply.body))
            elif self._has_prefiller:
                asking = exchange.body.changed(translator.ASKING_FOR_IDS)
                return exchange.with_body(asking), self._note_prefill
            elif self._decode.can_compute_ahead:
                said = await self._decode.compute_ahead(Patch(translator.ASKING_FOR_IDS))
                translation.keep(renderer.read(assignment, translator, said.raw))
            else:
                raise Untranslatable("its decoder would have to compute the prompt twice")
        if self._has_prefiller:
            with_ids = self._with_ids(self._usable_rendering(), {})
            exchange = exchange.with_body(exchange.body.changed(with_ids))
        return exchange, None

    def _note_prefill(self, prefiller: Rank, reply: Event) -> None:
        assignment, translation = self._assignment, self._translation
        if all(are_alike(assignment.build, one) for one in prefiller.endpoint.builds):
            with contextlib.suppress(Untranslatable):
                translation.keep(self._renderer.read(assignment, translation.translator, reply.raw))

    async def _become_a_chat(self, rendered: Rendered) -> None:
        request, assignment, translation = self._request, self._assignment, self._translation
        if not translation.chat:
            return
        decoder = self._decode.rank.endpoint
        room = decoder.max_model_len - rendered.tokens
        fields, writer = translation.translator.translate(
            request.body, rendered.rendering, assignment.build.version, rendered.tokens, room
        )
        chat = translation.chat.changed(fields)
        # A render route has refused tools already, if the engines have no parser for them.
        is_in_doubt = CHAT.has_tools(chat) and not translation.translator.RENDER_ROUTE
        if is_in_doubt and not await self._renderer.abilities.has(decoder, Ability.TOOLS):
            raise Untranslatable("its decoder takes no tools in a chat")
        request.change(self._own.on_route(CHAT, chat))
        salt_field = CACHE_SALT
        if salt := assignment.exchange.body.fields.get(salt_field):
            chat = chat.changed({salt_field: salt})
        self._decode.send_instead(self._own.on_route(CHAT, chat))
        self._decode.client.follow_route(writer)
        self._sent_ids = rendered.rendering.ids


def resumed_handoff(
    assignment: Assignment, decode: Decode, new_handoff: NewHandoff, connector: Connector
) -> Handoff:
    """For a stream that has been cut. Its prefill is a chat too, so that must repeat the ids."""
    if connector.has_store:
        return new_handoff(assignment, None)  # a decoder finds only the KV of its own tokens
    request, exchange = assignment.request, assignment.exchange
    extras = request.family.requests

    def check(prefiller: Rank, reply: Event) -> None:
        if _has_ids(reply, extras.chat_ids_in(exchange.body)):
            return
        decode.forget_cache()
        if not connector.decoder_can_prefill:
            message = f"{prefiller.endpoint.label} did not take the token ids that we sent it"
            raise ProxyError(502, message, cause=Cause.FAILED)
        request.do_without_prefiller("other_prompt")
        raise StartOver(Reason.NO_PREFILLER)

    asking = exchange.with_body(exchange.body.changed({RETURN_TOKEN_IDS: True}))
    return new_handoff(msgspec.structs.replace(assignment, exchange=asking), check)


def _has_ids(event: Event, ids: msgspec.Raw) -> bool:
    try:
        return event.prompt_ids is not None and are_same_ids(ids, event.prompt_ids)
    except ValueError:
        return False
