"""What would become of a request in a deployment, if it came now. No I/O."""

from enum import IntEnum

from pd_proxy.admission.queue import Queue
from pd_proxy.fleet.deployment import Deployment
from proxy_core.api.route import Route
from registry import clock


class Prospect(IntEnum):
    """A lower number is better."""

    ROOM = 0
    PREEMPTION = 1  # another request would give way to it
    QUEUE = 2
    PAUSE = 3
    REFUSAL = 4  # it would find the queue full
    OUTAGE = 5

    @property
    def as_reason(self) -> str:
        return {Prospect.PAUSE: "it is paused", Prospect.OUTAGE: "it is down"}.get(
            self, "it is full"
        )


def prospect_in(deployment: Deployment, model: str, route: Route, priority: int) -> Prospect:
    if deployment.agreed.gate.is_closed:
        return Prospect.PAUSE
    if deployment.catalog.why_unserved(model := deployment.catalog.routed_as(model), route):
        return Prospect.OUTAGE
    constraints, worst = deployment.dispatcher.constraints_for(route, model), Prospect.ROOM
    for queue in _queues_on_its_way(deployment, model, route):
        if queue.has_room(constraints, priority):
            continue
        if not (endpoints := queue.suitable(constraints)):
            return Prospect.OUTAGE
        is_for_decoders = queue is deployment.summed.decoders
        preemptor = deployment.local.preemptor
        if is_for_decoders and preemptor.can_make_room(endpoints, priority, clock.now()):
            worst = max(worst, Prospect.PREEMPTION)
        else:
            worst = max(worst, Prospect.REFUSAL if queue.is_full else Prospect.QUEUE)
    return worst


def _queues_on_its_way(deployment: Deployment, model: str, route: Route) -> list[Queue]:
    prefillers, decoders = deployment.summed.prefillers, deployment.summed.decoders
    if not route.runs_model:
        return []
    if not prefillers.pool.eligible(model):
        return [decoders]
    # Prompts nearly always wait a little inside a prefiller, so only a wait with us counts.
    queues = [prefillers] if prefillers.pool.slots or deployment.settings.tenants else []
    return [decoders, *queues] if route.generates else queues
