"""Giving all workers one salt for one set of weights, and one view of the engines' KV store."""

import math

from msgspec import Struct

from pd_proxy.discovery.kv_store import Examination
from pd_proxy.doors.doors import Doors
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Part
from pd_proxy.doors.touch import Touch
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import DeploymentState
from pd_proxy.kv import weights_record
from pd_proxy.kv.continuity import Continuity, last_running
from pd_proxy.kv.weights_record import WeightsRecord

_PROBE_INTERVAL = 1.0  # while a worker is out of touch


class Said(Struct, frozen=True, array_like=True):
    """Of one deployment."""

    weights: weights_record.Said
    store: Examination


class _Deployment:
    """What a deployment needs only if there are several workers."""

    def __init__(self, doors: Doors, state: DeploymentState) -> None:
        self.record = WeightsRecord(doors.me.id, doors.secret(f"weights of {state.name}"))
        self._continuity = Continuity(doors.view.contact, state.agreed.gate.note_missed_pause)
        self._local, self._probed_at = state.local, -math.inf
        state.agreed.weights_salt.share(self.record, self._continuity)

    def say(self, touch: Touch, now: float) -> Said:
        if not self._continuity.note_contact(now) and touch is not Touch.STARTING:
            self._look_at_engines(now)
        self.record.note_halts(self._local.prober.halts_seen)
        return Said(self.record.say(touch is Touch.CURRENT, now), self._local.kv_store.say())

    def hear(self, worker: Worker, said: Said, now: float) -> bool:
        """Return whether we should answer at once."""
        is_urgent = self.record.hear(worker.id, said.weights, now)
        self._local.kv_store.hear(worker.id, said.store, self.record.has_origin_of(said.weights))
        return is_urgent

    def forget(self, worker: Worker) -> None:
        self.record.forget(worker.id)
        self._local.kv_store.forget(worker.id)

    def _look_at_engines(self, now: float) -> None:
        members = self._local.membership.endpoints()
        self._continuity.note_running(last_running(members, now), now)
        if now > self._probed_at + _PROBE_INTERVAL:
            self._probed_at = now
            for member in members:
                self._local.prober.probe_now(member)


class WeightsPart(Part[dict[str, Said]]):
    name, schema = "weights", dict[str, Said]

    def __init__(self, doors: Doors, fleet: Fleet) -> None:
        self._doors, self._fleet = doors, fleet
        self._deployments: dict[DeploymentState, _Deployment] = {}
        self._others: dict[Worker, dict[str, Said]] = {}

    def say(self, now: float) -> dict[str, Said]:
        touch = self._doors.touch(now)
        return {state.name: one.say(touch, now) for state, one in self._follow_fleet(now).items()}

    def hear(self, worker: Worker, said: dict[str, Said], now: float) -> None:
        deployments = self._follow_fleet(now)
        self._others[worker] = said
        for state, one in deployments.items():
            if state.name not in said:
                one.forget(worker)
            elif one.hear(worker, said[state.name], now):
                self._doors.hurry()

    def forget(self, worker: Worker, has_left: bool, now: float) -> None:
        self._others.pop(worker, None)
        for one in self._deployments.values():
            one.forget(worker)

    def _follow_fleet(self, now: float) -> dict[DeploymentState, _Deployment]:
        states, known = self._fleet.states.values(), self._deployments
        if list(states) != list(known):
            self._deployments = {one: known.get(one) or self._join(one, now) for one in states}
        return self._deployments

    def _join(self, state: DeploymentState, now: float) -> _Deployment:
        deployment = _Deployment(self._doors, state)
        for worker, said in self._others.items():
            if state.name in said:
                deployment.hear(worker, said[state.name], now)
        return deployment
