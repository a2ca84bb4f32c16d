"""Giving all workers one salt for one set of weights, and one view of the engines' KV store."""

from msgspec import Struct

from pd_proxy.discovery.kv_store import Examination
from pd_proxy.doors.doors import Doors
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Part
from pd_proxy.doors.touch import Touch
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import DeploymentState
from pd_proxy.kv import weights_record
from pd_proxy.kv.weights_record import WeightsRecord
from pd_proxy.shared_state.pause_watch import PauseWatch
from registry import clock


class Said(Struct, frozen=True, array_like=True):
    """Of one deployment."""

    weights: weights_record.Said
    store: Examination


class _Deployment:
    """What a deployment needs only if there are several workers."""

    def __init__(self, doors: Doors, fleet: Fleet, state: DeploymentState) -> None:
        self._record = WeightsRecord(doors.me.id, doors.secret(f"weights of {state.name}"))
        self._watch, self._local = PauseWatch(doors.view.contact, fleet, state), state.local
        state.agreed.weights_salt.share(self._record, self._watch.continuity)

    def say(self, is_current: bool, now: float) -> Said:
        self._watch.look(now)
        self._record.note_halts(self._local.prober.halts_seen)
        return Said(self._record.say(is_current, now), self._local.kv_store.say())

    def hear(self, worker: Worker, said: Said, now: float) -> bool:
        """Return whether we should answer at once."""
        is_urgent = self._record.hear(worker.id, said.weights, now)
        self._local.kv_store.hear(worker.id, said.store, self._record.has_origin_of(said.weights))
        return is_urgent

    def forget(self, worker: Worker) -> None:
        self._record.forget(worker.id)
        self._local.kv_store.forget(worker.id)


class WeightsPart(Part[dict[str, Said]]):
    name, schema = "weights", dict[str, Said]

    def __init__(self, doors: Doors, fleet: Fleet) -> None:
        self._doors, self._fleet = doors, fleet
        self._deployments: dict[str, _Deployment] = {}
        self._others: dict[Worker, dict[str, Said]] = {}
        fleet.on_new_state(self._join)

    def say(self, now: float) -> dict[str, Said]:
        for name in self._deployments.keys() - self._fleet.states.keys():
            del self._deployments[name]
        is_current = self._doors.touch(now) is Touch.CURRENT
        return {name: one.say(is_current, now) for name, one in self._deployments.items()}

    def hear(self, worker: Worker, said: dict[str, Said], now: float) -> None:
        self._others[worker] = said
        for name, one in self._deployments.items():
            if name not in said:
                one.forget(worker)
            elif one.hear(worker, said[name], now):
                self._doors.hurry()

    def forget(self, worker: Worker, has_left: bool, now: float) -> None:
        self._others.pop(worker, None)
        for one in self._deployments.values():
            one.forget(worker)

    def _join(self, state: DeploymentState) -> None:
        deployment = self._deployments[state.name] = _Deployment(self._doors, self._fleet, state)
        for worker, said in self._others.items():
            if state.name in said:
                deployment.hear(worker, said[state.name], clock.now())
        self._doors.hurry()
