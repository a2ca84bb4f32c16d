"""Gathers the status of the whole service, and gives other workers our part of theirs."""

import math
from collections.abc import Callable, Iterable

from msgspec import Struct
from msgspec.structs import replace
from prometheus_client.core import Metric

from pd_proxy.config.configuration import Configuration
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Call
from pd_proxy.doors.store import public_name
from pd_proxy.report import roll
from pd_proxy.report.digests import SettingDigests
from pd_proxy.report.door_metrics import DoorMetrics
from pd_proxy.report.figures import WorkerFigures, figures_of, for_another_door
from pd_proxy.report.polling import Poll
from pd_proxy.report.roll import Outline, Roll
from pd_proxy.report.status import StatusBuilder
from pd_proxy.report.sums import summed
from proxy_core.observe.recent import history
from proxy_core.status import Finding, PdStatus, StoreStatus
from registry import clock


class _Question(Struct):
    known_settings: list[bytes]  # those that the asker has compared with its own
    with_past: bool


class _Answer(Struct):
    figures: WorkerFigures
    settings: tuple[bytes, dict[str, bytes]] | None  # their digests, unless the asker knows them


_STATUS = Call("status", _Question, _Answer)


class Overview:
    """A door that runs alone asks no one, and its status is that of its one worker."""

    def __init__(self, builder: StatusBuilder, configuration: Callable[[], Configuration]) -> None:
        self._builder, self._shared, self._fleet = builder, builder.shared, builder.fleet
        self._exchanges, self._observer = builder.exchanges, builder.exchanges.observer
        self._doors = doors = builder.shared.doors
        self._secret = doors.secret("status")
        self._configuration = configuration
        self._known_digests: SettingDigests | None = None
        self._roll = Roll(doors.view, self._outline)
        self._poll = Poll(lambda: doors.others, self._ask)
        self._wanting_past = 0
        self._metrics: DoorMetrics | None = None
        self._replaced_at = -math.inf

    def start(self) -> None:
        """Call this once all metrics are registered, and before the first request."""
        if self._doors.is_shared:
            self._doors.add(self._roll)
            self._doors.answer(_STATUS, self._answer)
        if directory := self._shared.scratch:
            self._metrics = DoorMetrics(self._doors, directory, self._observer.registry.collect)
            if self._metrics.is_replacement:
                self._replaced_at = clock.now()

    def close(self) -> None:
        self._poll.close()
        if self._metrics:
            self._metrics.close()

    def findings(self) -> list[Finding]:
        """Return what this worker knows to be wrong with the doors, without asking any."""
        doors, now, store = self._doors, clock.now(), self._store()
        found = [*roll.of_the_store(store, doors.touch(now))]
        if doors.is_shared:
            found += roll.of_strangers(doors.unreadable.logged_at, now)
            found += self._roll.findings(self._digests().differences, now)
        # The requests of a door that we cannot hear look like a stranger's.
        if not any(one.kind in ("store", "door_lost") for one in found):
            for one in self._fleet.deployments:
                found += roll.of_other_senders(one.summed.decoders.pool)
        return found

    async def status(self, build_own: Callable[[], PdStatus], with_history: bool) -> PdStatus:
        theirs = await self._gather(with_history) if self._doors.is_shared else {}
        own = build_own()
        if with_history:
            pasts = [self._observer.past(), *(one.past for one in theirs.values())]
            own = replace(own, history=history(pasts))
        return self._joined(own, theirs) if self._doors.is_shared else own

    async def metrics(self) -> Iterable[Metric]:
        return await self._metrics.collect() if self._metrics else self._observer.registry.collect()

    def _joined(self, own: PdStatus, theirs: dict[Worker, WorkerFigures]) -> PdStatus:
        figures = {self._doors.me: figures_of(own, self._observer, self._secret, False)} | theirs
        by_door: dict[str, list[WorkerFigures]] = {}
        for worker, its in figures.items():
            by_door.setdefault(worker.door_id, []).append(its)
        doors = self._roll.doors(figures, self._digests().differences, clock.now())
        views = self._roll.of_views(own.members, theirs)
        return replace(
            summed(own, list(by_door.values()), self._secret),
            doors=doors,
            store=self._store(),
            findings=[*own.findings, *roll.of_gaps(doors), *views],
        )

    async def _gather(self, with_past: bool) -> dict[Worker, WorkerFigures]:
        self._wanting_past += with_past
        try:
            return await self._poll.answers()
        finally:
            self._wanting_past -= with_past

    async def _ask(self, worker: Worker) -> WorkerFigures | None:
        question = _Question(list(self._digests().differences), self._wanting_past > 0)
        answer = (await self._doors.ask(_STATUS, question, worker.id)).by_worker.get(worker)
        if answer and answer.settings:
            self._digests().compare(*answer.settings)
        return answer.figures if answer else None

    async def _answer(self, asker: Worker, question: _Question) -> _Answer:
        me, digests = self._doors.me, self._digests()
        own = self._builder.build("", None)
        figures = figures_of(own, self._observer, self._secret, question.with_past)
        # What siblings say to each other never enters the store.
        if asker.door_id != me.door_id:
            figures = for_another_door(figures, me.door)
        is_known = digests.of_all in question.known_settings
        return _Answer(figures, None if is_known else (digests.of_all, digests.by_name))

    def _outline(self, now: float) -> Outline:
        return Outline(
            self._digests().of_all,
            self._exchanges.draining,
            now < self._replaced_at + roll.REPORTED_FOR,
        )

    def _digests(self) -> SettingDigests:
        current, known = self._configuration(), self._known_digests
        if not known or known.configuration is not current:
            self._known_digests = known = SettingDigests(
                current, self._shared.settings, self._secret
            )
        return known

    def _store(self) -> StoreStatus | None:
        if not (url := self._shared.settings.shared_state):
            return None
        error = self._doors.why_out_of_touch(clock.now())
        return StoreStatus(public_name(url), not error, error)
