"""Which routes' streams a deployment's engines can resume, as far as they have shown. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pd_proxy.connectors.base import Connector, HandoffMode
from pd_proxy.discovery.abilities import Abilities
from proxy_core.api import ROUTES
from proxy_core.api.route import Route
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.pool import Pool
from proxy_core.family import EngineFamily
from proxy_core.family.probes import Ability
from proxy_core.status import RouteResume

_PROBLEMS = {
    Ability.CHAT_IDS: "no decoder takes a chat's token ids",
    Ability.RENDER: "no engine renders it to token ids",
    Ability.IDS_IN_REPLY: "the model gives no token ids on it",
}


class Obstacle(NamedTuple):
    """Why no stream on a route can be resumed, and what an operator can do about that."""

    problem: str
    cure: str


_USE_COMPLETIONS = "no flag changes that, but /v1/completions is resumed"
_TURNED_OFF = Obstacle("--max-resumes is 0", "raise that limit")


@dataclass(frozen=True, kw_only=True)
class ResumableRoutes:
    """An engine that has not been asked yet is taken to be able."""

    connector: Connector
    mode: HandoffMode
    prefillers: Pool
    decoders: Pool
    abilities: Abilities
    may_resume: bool

    @property
    def family(self) -> EngineFamily:
        return self.decoders.family

    def obstacle(self, route: Route, model: str = "") -> Obstacle | None:
        """Say why the engines cannot serve a request on the route from its token ids."""
        probes, translator = self.family.probes, self.family.translators.get(route)
        if not (decoders := self.decoders.eligible(model)):
            return None
        if not (translator or self.family.requests.has_token_ids(route)):
            return Obstacle(f"{self.family.name} gives no token ids on it", _USE_COMPLETIONS)
        if self.family.resumes.ids_come_last(route):
            problem = f"{self.family.name} gives its ids last, so it can only be moved"
            return Obstacle(problem, _USE_COMPLETIONS)
        if translator and not any(map(self._is_new_enough, decoders)):
            return Obstacle("the decoders' version is too old or unknown", probes.CURE_FOR_VERSION)
        if translator and not (translator.RENDER_ROUTE or self._has_prefill_reply_in_time):
            cure = "use a connector whose decode leg follows the prefill, with no --decoder-first"
            return Obstacle("this hand-off cannot wait for the prefiller's token ids", cure)
        for ability, engines in self.needs(route, model):
            if not any(self.abilities.may_have(one, ability) for one in engines):
                return Obstacle(_PROBLEMS[ability], probes.CURES[ability])
        return None

    def needs(self, route: Route, model: str = "") -> Iterator[tuple[Ability, Iterable[Endpoint]]]:
        """Yield each ability that the route needs, and the engines of which one must have it."""
        decoders, translator = self.decoders.eligible(model), self.family.translators.get(route)
        # Decoders that cannot prefill cannot be asked, so their version must do.
        if (translator or route.has_parsers) and self.connector.decoder_can_prefill:
            yield Ability.CHAT_IDS, decoders
        if translator and translator.RENDER_ROUTE:
            yield Ability.RENDER, self.engines(model)
        elif translator:
            yield Ability.IDS_IN_REPLY, filter(self._is_new_enough, decoders)

    def report(self) -> list[RouteResume]:
        # We do not ask engines whether they have a route that is off by default.
        routes = (one for one in ROUTES.values() if one.generates and not one.cure_if_missing)
        return [self._report_on(one) for one in routes if one not in self.family.foreign_routes]

    def _report_on(self, route: Route) -> RouteResume:
        if obstacle := self.obstacle(route) if self.may_resume else _TURNED_OFF:
            return RouteResume(route.path, False, *obstacle)
        is_shown = bool(self.decoders.eligible()) and all(
            any(self.abilities.is_known_to_have(one, ability) for one in engines)
            for ability, engines in self.needs(route)
        )
        return RouteResume(route.path, is_shown or None)

    def engines(self, model: str) -> Iterator[Endpoint]:
        """Yield those that are new enough to render a request, the prefillers first."""
        for pool in (self.prefillers, self.decoders):
            yield from filter(self._is_new_enough, pool.eligible(model))

    @property
    def _has_prefill_reply_in_time(self) -> bool:
        # The connectors whose decoders cannot prefill join the legs by an id that names the route.
        is_in_turn = self.mode in (HandoffMode.PREFILL_FIRST, HandoffMode.GATED)
        return is_in_turn and self.connector.decoder_can_prefill

    def _is_new_enough(self, endpoint: Endpoint) -> bool:
        return any(self.family.probes.can_translate(one.version) for one in endpoint.builds)
