"""What a front door knows from before its start, and of the deployments that it lacks for now."""

import logging
from collections.abc import Iterable, Iterator

from msgspec import structs

from pd_proxy.admission.adapters import Adapters
from pd_proxy.admission.pause import Pause
from pd_proxy.config.settings import Settings
from pd_proxy.doors.doors import Doors
from pd_proxy.fleet.directives import (
    EVERY_DEPLOYMENT,
    Count,
    Directive,
    Directives,
    Edition,
    Key,
    Kind,
    Stage,
)
from pd_proxy.fleet.state import DeploymentState
from pd_proxy.fleet.store import Content, FleetStore, Remembered
from pd_proxy.storage.paths import state_path
from pd_proxy.tenancy.ledger import Ledger, open_ledger
from registry.address import Address

log = logging.getLogger(__name__)

_NO_PORT = "a proxy with --port 0 has no state file"


class Memory:
    """Owns the state files, and gives each deployment back what operators had done to it."""

    def __init__(self, settings: Settings, doors: Doors) -> None:
        self._store: FleetStore | None = None
        self.ledger: Ledger | None = None
        # The next process with port 0 gets another port, and a stranger may later get this one.
        if settings.port:
            where = settings.state_dir, settings.host, settings.port
            path = state_path(*where, ".json")
            self._store = FleetStore(path, settings.host, settings.port, doors.me.number == 0)
            path = state_path(*where, ".tenants.jsonl")
            self.ledger = open_ledger(path, doors.me.number, settings.workers)
        loaded = self._store.loaded if self._store else Content()
        self.absent = dict(loaded.deployments)
        self.adapters = Adapters(doors.me.id)
        self.adapters.give_up(loaded.adapters)
        self.directives, self._is_shared = Directives(doors.me.id), doors.is_shared
        self.has_loaded_directives = self._is_shared and loaded.directives is not None
        if self._is_shared and loaded.directives:
            self.directives.merge(loaded.directives)
        else:
            self.directives.adopt(_directives_to_pause(loaded))
        for name, one in self.absent.items():
            self.directives.count_up_to(name, Count(max(one.pauses, 1 if one.pause else 0)))

    @property
    def error(self) -> str:
        """Why a state file is out of date, if one is."""
        files = (one for one in (self._store, self.ledger) if one and one.error)
        return "; ".join(f"{one.path}: {one.error}" for one in files)

    def recall(self, name: str) -> Remembered:
        """The deployment is about to run, and keeps its own state from now on."""
        # A new name may stand for old engines, whose KV store has the KV of earlier weights.
        pauses = self.directives.count(name).counted or self.directives.most_pauses
        return self.absent.pop(name, None) or Remembered(pauses=pauses)

    def keep(self, name: str, remembered: Remembered) -> None:
        """The deployment has ended."""
        self.absent[name] = remembered

    def take_drains(self, addresses: set[Address]) -> set[Address]:
        """Return those that were drained in an absent deployment, which now forgets that."""
        drained = {at for one in self.absent.values() for at in one.cordons()[0]}
        self.absent = {n: one.without_drains_of(addresses) for n, one in self.absent.items()}
        return drained & addresses

    def report(self, states: Iterable[DeploymentState]) -> None:
        """Say what is in force in these new deployments that their settings do not show."""
        where = self._store.path if self._store else "memory"
        for state in states:
            if words := Remembered.of(state).in_words():
                log.warning("remembered in %s for deployment %s: %s", where, state.name, words)
        for name, one in self.absent.items():
            if words := one.in_words():
                log.warning("kept in %s until deployment %s is back: %s", where, name, words)

    def save(self, running: dict[str, Remembered]) -> None:
        if not self._store:
            return
        directives = self.directives
        pauses = {
            directive.key.deployment: directive.pause
            for directive in directives.in_force(Kind.PAUSE)
        }
        self.absent = {n: structs.replace(it, pause=pauses.get(n)) for n, it in self.absent.items()}
        has_directives = self._is_shared and directives.edition() != Edition()
        content = Content(
            deployments=self.absent | running,
            paused=EVERY_DEPLOYMENT in pauses,
            to_resume=[directive.key.address for directive in directives.in_force(Kind.UNPAUSE)],
            directives=directives.edition() if has_directives else None,
            adapters=self.adapters.records,
        )
        self._store.save(content)

    async def why_unsaved(self) -> str:
        return await self._store.why_unsaved() if self._store else _NO_PORT

    def close(self) -> None:
        for file in (self._store, self.ledger):
            if file:
                file.close()


def _directives_to_pause(content: Content) -> Iterator[Directive]:
    pauses = {name: one.pause for name, one in content.deployments.items() if one.pause}
    if content.paused:
        modes = (structs.replace(one, members=(), engines=(), models=()) for one in pauses.values())
        pauses[EVERY_DEPLOYMENT] = next(modes, Pause())
    for name, pause in pauses.items():
        yield Directive(Key(Kind.PAUSE, deployment=name), True, stage=Stage.SEALED, pause=pause)
    for address in content.to_resume:
        yield Directive(Key(Kind.UNPAUSE, address), True)
