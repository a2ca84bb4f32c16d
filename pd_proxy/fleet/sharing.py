"""Sharing a model's requests among the deployments that serve it.

1. A request prefers the first deployment, or the one that is drawn for it by weight. It begins in
   another if its prospect is better there, but it does not overtake those that wait already.
2. A waiting request is sent on as soon as its prospect is better elsewhere.
3. If a deployment fails a request, the one with the best prospect is next. The request does not
   return. If it was only refused a place in a queue, it goes on only to where it need not wait.
4. A request stays where it is once it has shown output, or has moved too often.
5. It goes only to where its name means the same model, and the context is not too short for it.
"""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from pd_proxy.admission.claim import Priority
from pd_proxy.admission.places import Busy
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.prospects import Prospect, prospect_in
from pd_proxy.fleet.traffic_split import TrafficSplit
from pd_proxy.request.context import Phase, RequestContext
from proxy_core.api.route import Route
from proxy_core.endpoints.builds import context_needed
from proxy_core.errors import FULL, SHUTTING_DOWN, ProxyError, for_log
from proxy_core.http.messages import Reply
from proxy_core.observe.timeline import Decision

_MOST_MOVES = 8
_TICK = 0.025
# With one deployment there is nowhere to go until a reload.
_TICK_WITH_ONE = 0.5
# A request that is sent on needs a few turns of the event loop to take the room that we have seen.
_BETWEEN_MOVES = 0.001

Deployments = Sequence[Deployment]


class _SentOn(ProxyError):
    """Ends a request's wait, since another deployment will serve it sooner."""

    def __init__(self, why: str, to: Deployment) -> None:
        super().__init__(429, why)
        self.to = to


class Sharing:
    """Each method is given the deployments that the config file has now, in its order."""

    def __init__(self) -> None:
        self.split = TrafficSplit()

    def begin(self, request: RequestContext, first: Deployment, among: Deployments) -> Deployment:
        """Return where the request begins, given the first deployment that has its model."""
        if len(among) == 1:
            return first
        model, route, priority = _model_of(request, first), request.route, request.claim.priority
        if not (others := _others_serving(model, first, among)):
            return first
        preferred = self._preferred(request, model, first, others)
        if (here := prospect_in(preferred, model, route, priority)) is Prospect.ROOM:
            return preferred
        better = _better_than(
            here, model, route, priority, _others_serving(model, preferred, among)
        )
        if not (other := _first_to_take(request, model, preferred, better)):
            return preferred
        if here <= Prospect.QUEUE and _send_one_on(preferred, among, model, priority):
            return preferred
        request.timeline.note(Decision.REROUTED, f"passed {preferred.name}: {here.as_reason}")
        return other

    def after(
        self, end: ProxyError | Reply, request: RequestContext, home: Deployment, among: Deployments
    ) -> Deployment | None:
        """Return where the request goes on, if `end` is not to be its answer."""
        status = end.head.status if isinstance(end, Reply) else end.status
        if (status < 500 and status not in FULL) or request.has_streamed:
            return None
        why = f"it answered {status}" if isinstance(end, Reply) else for_log(end)
        if isinstance(end, _SentOn):
            request.leave(why, is_for_good=False)
            return end.to
        # With --max-attempts 1, an operator has asked that no request runs twice.
        may_have_run = request.failed_attempts and status not in FULL
        if (may_have_run and home.settings.max_attempts == 1) or why == SHUTTING_DOWN:
            return None
        is_busy, model = isinstance(end, Busy), _model_of(request, home)
        worst = Prospect.QUEUE if is_busy else Prospect.REFUSAL
        others = _others_serving(model, home, among)
        better = _better_than(worst, model, request.route, request.claim.priority, others)
        if other := _first_to_take(request, model, home, better):
            request.leave(why, is_for_good=not is_busy)
        return other

    def _preferred(
        self, request: RequestContext, model: str, first: Deployment, others: Deployments
    ) -> Deployment:
        if all(one.settings.weight is None for one in (first, *others)):
            return first
        able = [first, *(one for one in others if _has_the_model(one, request, model))]
        longest = max(able, key=lambda one: one.catalog.max_model_len(model))
        by_name = {
            one.name: one
            for one in able
            if _weight_of(one) and _can_serve(one, model, request.route)
            if _is_long_enough(one, request, model, longest)
        }
        if not (weights := {name: _weight_of(one) for name, one in by_name.items()}):
            return first
        return by_name[self.split.draw(weights, model, request.claim.tenant, request.prompt)]


async def keep_sending_on(
    homes: Iterable[Deployment], deployments: Callable[[], Deployments]
) -> None:
    """`homes` is a live view, which also has the deployments that a reload has removed."""
    while True:
        has_moved = [_send_one_on(home, deployments()) for home in homes]
        tick = _TICK if len(has_moved) > 1 else _TICK_WITH_ONE
        await asyncio.sleep(_BETWEEN_MOVES if any(has_moved) else tick)


def _send_one_on(
    home: Deployment, among: Deployments, only_for: str = "", down_to: int = Priority.LOW
) -> bool:
    """Return whether a waiting request has gone. The defaults allow any model and priority."""
    better: dict[tuple[str, Route, int, bool], tuple[Prospect, Deployments]] = {}
    for request, is_outage in _waiting_in(home, among):
        model, route, priority = _model_of(request, home), request.route, request.claim.priority
        if priority > down_to or only_for not in ("", model):
            continue
        if (key := (model, route, priority, is_outage)) not in better:
            here = Prospect.OUTAGE if is_outage else _prospect_while_waiting(home, *key[:3])
            others = _others_serving(model, home, among)
            better[key] = here, _better_than(here, model, route, priority, others)
        here, choices = better[key]
        if other := _first_to_take(request, model, home, choices):
            request.claim.turn_away(_SentOn(here.as_reason, other))
            return True
    return False


def _waiting_in(home: Deployment, among: Deployments) -> Iterator[tuple[RequestContext, bool]]:
    """Yield those that could go, the first in line first, and whether each waits out an outage."""
    if len(among) == 1 and among[0].name == home.name:
        return
    requests = home.local.open_requests
    if home.agreed.gate.is_closed:
        held = [one for one in requests if one.phase is Phase.PAUSED and one.claim.is_waiting]
        for request in sorted(held, key=lambda one: one.claim.priority):
            if not request.has_begun_a_part:
                yield request, False
        return
    lines = [
        line
        for queue in home.summed.queues
        for line in queue.order.lines()
        # If it cannot start over, a decoder has set blocks aside for it.
        if line.constraints.can_start_over and _others_serving(line.constraints.model, home, among)
    ]
    by_claim = {one.claim: one for one in requests} if lines else {}
    for line in sorted(lines, key=lambda line: line.priority):
        for entry in itertools.chain(line.next_up(), line.entries):
            if entry.claim not in by_claim:
                continue  # its client has left
            request, is_outage = by_claim[entry.claim], entry.outage_timer is not None
            # To leave with some of its parts done would waste them.
            is_under_way = request.has_streamed or (request.has_begun_a_part and not is_outage)
            if not (is_under_way or request.pinned):
                yield request, is_outage


def _prospect_while_waiting(home: Deployment, model: str, route: Route, priority: int) -> Prospect:
    prospect = prospect_in(home, model, route, priority)
    # It has its place in the queue, and members that a reload has removed still serve it.
    return prospect if prospect in (Prospect.PREEMPTION, Prospect.PAUSE) else Prospect.QUEUE


def _model_of(request: RequestContext, home: Deployment) -> str:
    return home.catalog.model_for(request.model_name) or home.catalog.usual_model()


def _others_serving(model: str, home: Deployment, among: Deployments) -> Deployments:
    """This looks only at cached answers. An engine that lists no models seems to serve any."""
    return [
        one
        for one in among
        if one.name != home.name
        and (one.summed.decoders.pool.eligible(model) or one.summed.prefillers.pool.eligible(model))
    ]


def _better_than(
    ours: Prospect, model: str, route: Route, priority: int, others: Deployments
) -> Deployments:
    """Return the best prospect first. Among equals it is the greatest weight, then the first."""
    rated = {one: (prospect_in(one, model, route, priority), -_weight_of(one)) for one in others}
    return sorted((one for one in others if rated[one][0] < ours), key=rated.__getitem__)


def _first_to_take(
    request: RequestContext, model: str, home: Deployment, choices: Deployments
) -> Deployment | None:
    for one in choices if request.moves < _MOST_MOVES else ():
        if _has_the_model(one, request, model) and _is_long_enough(one, request, model, home):
            return one
    return None


def _has_the_model(deployment: Deployment, request: RequestContext, model: str) -> bool:
    is_same = _model_of(request, deployment) == model and deployment.catalog.lists(model)
    has_route = deployment.catalog.has_route(request.route)
    return is_same and has_route and deployment.name not in request.failed_by


def _is_long_enough(
    one: Deployment, request: RequestContext, model: str, other: Deployment
) -> bool:
    """Say whether its context fits the request, or is at least as long as the other's."""
    if (length := one.catalog.max_model_len(model)) >= other.catalog.max_model_len(model):
        return True
    reply = request.token_limit if request.route.generates else 0
    return length >= context_needed(other.estimate_tokens(request.prompt), reply)


def _can_serve(deployment: Deployment, model: str, route: Route) -> bool:
    return not (deployment.agreed.gate.is_closed or deployment.catalog.why_unserved(model, route))


def _weight_of(deployment: Deployment) -> float:
    return 1 if (weight := deployment.settings.weight) is None else weight
