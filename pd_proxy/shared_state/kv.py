"""Sharing the decoders' secrets, and what else explains the engines' counters of KV."""

import math

from msgspec import Struct

from pd_proxy.doors.doors import Doors
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Part, Topic
from pd_proxy.doors.touch import Touch
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import DeploymentState, Shared
from pd_proxy.kv.flow import Sent
from pd_proxy.kv.shared_salts import SharedSalts
from pd_proxy.shared_state.weights import WeightsPart

_FLOW_INTERVAL = 0.5
_MOST_PREFILLERS = 256


class Flows(Struct, frozen=True, array_like=True):
    """What a worker has sent to one deployment's decoders since it last said so."""

    deployment: str
    by_address: dict[str, dict[str, Sent]]


FLOWS = Topic("kv_flows", Flows)


def share_kv(shared: Shared, fleet: Fleet) -> None:
    def shortest_lease() -> float:
        leases = (state.local.leases for state in fleet.states.values())
        return min((one.shortest.seconds for one in leases), default=math.inf)

    doors = shared.doors
    salts = SharedSalts(doors.view, doors.secret("decoders"), shortest_lease, doors.hurry)
    shared.salts.share(salts.of)
    for part in salts, WeightsPart(doors, fleet), _Counters(doors, fleet):
        doors.add(part)
    shared.callbacks.share(doors)
    shared.telemetry.share(doors)


class _Counters(Part[dict[str, list[str]]]):
    """An engine's counters move for all workers' requests, so each must know of the others'.

    The snapshot has each deployment's prefillers that count aborted requests as late reads.
    """

    name, schema = "stray_notices", dict[str, list[str]]

    def __init__(self, doors: Doors, fleet: Fleet) -> None:
        self._doors, self._fleet = doors, fleet
        self._others: dict[Worker, dict[str, list[str]]] = {}
        self._sent_at = -math.inf
        doors.listen(FLOWS, self._hear_flows)

    def say(self, now: float) -> dict[str, list[str]]:
        states = self._fleet.states.values()
        if now > self._sent_at + _FLOW_INTERVAL:
            self._sent_at = now
            for state in states:
                self._tell_flows(state, now)
                # A prefiller may have joined us only since the others spoke of it.
                self._expect_stray_notices(state)
        strays = {state.name: state.local.leases.late_reads.with_stray_notices for state in states}
        return {
            name: sorted(str(one.address) for one in prefillers)[:_MOST_PREFILLERS]
            for name, prefillers in strays.items()
            if prefillers
        }

    def hear(self, worker: Worker, said: dict[str, list[str]], now: float) -> None:
        self._others[worker] = said
        for state in self._fleet.states.values():
            self._expect_stray_notices(state)

    def forget(self, worker: Worker, has_left: bool, now: float) -> None:
        self._others.pop(worker, None)
        for state in self._fleet.states.values():
            state.local.kv_flow.start_afresh()

    def _expect_stray_notices(self, state: DeploymentState) -> None:
        named = {at for said in self._others.values() for at in said.get(state.name, ())}
        for prefiller in state.local.membership.prefillers.endpoints.values() if named else ():
            if str(prefiller.address) in named:
                state.local.leases.late_reads.expect_stray_notices(prefiller)

    def _tell_flows(self, state: DeploymentState, now: float) -> None:
        flow = state.local.kv_flow
        if news := flow.take_news():
            self._doors.send(FLOWS, Flows(state.name, news))
        if self._doors.touch(now) is not Touch.CURRENT:
            flow.start_afresh()

    def _hear_flows(self, worker: Worker, flows: Flows) -> None:
        if state := self._fleet.states.get(flows.deployment):
            decoders = state.local.membership.decoders.endpoints.values()
            state.local.kv_flow.hear(flows.by_address, decoders)
