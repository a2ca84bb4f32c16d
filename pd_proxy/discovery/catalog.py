"""Which models a deployment has, and whether it can serve them now. No I/O."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pd_proxy.discovery.membership import Membership
from proxy_core.api.route import Route
from proxy_core.config.globs import Glob, is_glob
from proxy_core.endpoints.endpoint import cards_of
from proxy_core.endpoints.pool import Pool
from proxy_core.errors import ProxyError

_NO_COMMON_MODEL = "no model is being served by both a prefiller and a decoder"
_NO_COMMON_REVISION = "no prefiller that is up has the same revision as a decoder"


class Catalog:
    """Answers questions about models from what the endpoints of both roles have listed."""

    def __init__(
        self,
        membership: Membership,
        needs_prefillers: bool,
        aliases: Sequence[tuple[str, str]],
        takes_any_model: bool,
        of_the_fleet: Callable[[], Sequence["Catalog"]],
    ) -> None:
        """`of_the_fleet` returns the catalogs of today's deployments, in their order."""
        self.takes_any_model = takes_any_model
        self._membership = membership
        self._aliases = {name: model for name, model in aliases if not is_glob(name)}
        self._globs = [(Glob(name), model) for name, model in aliases if is_glob(name)]
        self.has_globs = bool(self._globs)
        self._of_the_fleet = of_the_fleet
        self._both = membership.prefillers, membership.decoders
        self._needed = self._both if needs_prefillers else self._both[1:]

    def model_for(self, name: str) -> str:
        """Return the engines' own name for what a client has asked for."""
        if self.has_globs and (model := self.captured_as(name)):
            return model
        return self._aliases.get(name, name)

    def captured_as(self, name: str) -> str:
        """Return the model that one of our glob aliases makes of the name, or else ""."""
        if (
            name in self._aliases
            or self._has_listed(name)
            or not (model := self._first_match(name))
        ):
            return ""
        fleet = self._of_the_fleet()
        # After a reload we are not among them, but our requests go on as they began.
        catalogs = fleet if self in fleet else [self, *fleet]
        if any(
            name in one._aliases or one._has_listed(name) or one.knows(name) for one in catalogs
        ):
            return ""
        # The fleet's first glob decides, or else another model would answer while its own is down.
        first = next(found for one in catalogs if (found := one._first_match(name)))
        return model if model == first else ""

    def _first_match(self, name: str) -> str:
        return next((model for glob, model in self._globs if glob.matches(name)), "")

    def _has_listed(self, name: str) -> bool:
        return name in self._both[1].ever_listed or name in self._both[0].ever_listed

    def routed_as(self, model: str) -> str:
        """Return the model that an engine must list in order to get the request."""
        if not self.takes_any_model:
            return model
        # An adapter that one engine has loaded can be loaded by any engine with its parent.
        card = next((card for card in self._cards() if card["id"] == model), None)
        return str(card.get("parent") or model) if card else ""

    def why_unserved(self, model: str, route: Route | None = None) -> str:
        """Return "" if a request for the model can be served now."""
        if route and route.runs_model and not route.generates:
            reasons = [pool.why_empty(model) for pool in self._both]
            return reasons[1] if all(reasons) else ""
        return "; ".join([why for pool in self._needed if (why := pool.why_empty(model))])

    def refusal(self, model: str, route: Route) -> ProxyError:
        """Return the error for a model that is not served now."""
        if self.why_unserved("", route):
            model = ""
        is_key = any(pool.refuses_our_key(model) for pool in self._needed)
        return ProxyError(502 if is_key else 503, self.why_unserved(model, route))

    def has_route(self, route: Route) -> bool:
        return route not in self._membership.decoders.family.foreign_routes

    def lists(self, model: str) -> bool:
        """Say whether some member has named the model, whether or not it is up."""
        return any(model in e.model_names for pool in self._both for e in pool.endpoints.values())

    def knows(self, model: str) -> bool:
        return self.lists(model) or model in self._membership.models_of_the_departed

    def names(self) -> list[str]:
        """Return the models as the engines list them, and then their exact aliases."""
        listed = dict.fromkeys(card["id"] for card in self._cards())
        aliases = dict.fromkeys(name for name, model in self._aliases.items() if model in listed)
        return list(listed | aliases)

    def cards(self, is_paused: bool, also: Iterable[str] = ()) -> list[dict[str, Any]]:
        """Return the entries of /v1/models. A model's has the longest context of its engines.

        A name in `also` gets an entry if a glob alias serves it.
        """
        endpoints = [e for e in self._membership.endpoints() if is_paused or e.lifecycle.can_serve]
        by_id = {card["id"]: card for card in cards_of(endpoints)}
        captured = {name: model for name in also if (model := self.captured_as(name))}
        for name, model in (self._aliases | captured).items():
            if model in by_id:
                by_id[name] = by_id[model] | {"id": name}
        return list(by_id.values())

    def why_not_serving(self) -> str:
        """Return "" while some model has all the engines that it needs."""
        if (reason := self.why_unserved("")) or len(self._needed) == 1:
            return reason
        prefilled, decoded = (_offers(pool) for pool in self._both)
        # An engine that lists no models serves any.
        revisions_agree = [
            ours == theirs
            for our_models, ours in decoded
            for their_models, theirs in prefilled
            if not (our_models and their_models) or our_models & their_models
        ]
        if any(revisions_agree):
            return ""
        return _NO_COMMON_REVISION if revisions_agree else _NO_COMMON_MODEL

    def max_model_len(self, model: str) -> float:
        """Return the longest context of any decoder that has the model, whether or not it is up."""
        return self._membership.decoders.longest_context(model)

    def default_model(self, route: Route) -> str:
        """Choose the model for a request that names none. It is "" if all engines agree.

        Left to their own defaults, a prefiller could hand one model's KV to another's decoder.
        """
        listings = {one.model_names for one in self._membership.endpoints() if one.models}
        if len(listings) <= 1:
            return ""
        for model in (str(card["id"]) for card in self._cards()):
            if not (reason := self.why_unserved(model, route)):
                return model
            # It is only down, and another model must not answer in its place.
            if all(any(e.serves(model) for e in pool.endpoints.values()) for pool in self._needed):
                raise ProxyError(503, reason)
        raise ProxyError(503, _NO_COMMON_MODEL)

    def usual_model(self) -> str:
        """Return the model that a request is for if it names none, as far as we can tell."""
        return next((str(card["id"]) for card in self._cards()), "")

    def _cards(self) -> Iterator[dict[str, Any]]:
        pools = reversed(self._both)
        return (card for pool in pools for one in pool.endpoints.values() for card in one.models)


def _offers(pool: Pool) -> set[tuple[frozenset[str], str]]:
    return {(one.model_names, build.revision) for one in pool.serving() for build in one.builds}
