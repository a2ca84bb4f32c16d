"""What a front door knows from before its start, and of the deployments that it lacks for now."""

import logging
from collections.abc import Iterable

from msgspec import structs

from pd_proxy.admission.pause import Pause
from pd_proxy.config.settings import Settings
from pd_proxy.fleet.state import DeploymentState
from pd_proxy.fleet.store import Content, FleetStore, Remembered
from pd_proxy.storage.paths import state_path
from pd_proxy.tenancy.ledger import Ledger
from registry.address import Address

log = logging.getLogger(__name__)

_NO_PORT = "a proxy with --port 0 has no state file"


class Memory:
    """Owns the state files, and gives each deployment back what operators had done to it."""

    def __init__(self, settings: Settings) -> None:
        self._store: FleetStore | None = None
        self.ledger: Ledger | None = None
        # The next process with port 0 gets another port, and a stranger may later get this one.
        if settings.port:
            where = settings.state_dir, settings.host, settings.port
            self._store = FleetStore(state_path(*where, ".json"), settings.host, settings.port)
            self.ledger = Ledger(state_path(*where, ".tenants.jsonl"))
        loaded = self._store.loaded if self._store else Content()
        self.is_paused = loaded.paused  # as a whole, so that a new deployment starts paused too
        self.to_unpause = set(map(Address.parse, loaded.to_resume))
        self._absent = dict(loaded.deployments)
        self._most_pauses = max((one.pauses for one in self._absent.values()), default=0)

    @property
    def error(self) -> str:
        """Why a state file is out of date, if one is."""
        files = (one for one in (self._store, self.ledger) if one and one.error)
        return "; ".join(f"{one.path}: {one.error}" for one in files)

    def set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused

    def note_unreached(self, addresses: Iterable[Address]) -> None:
        self.to_unpause.update(addresses)

    def note_unpaused(self, addresses: Iterable[Address]) -> None:
        self.to_unpause.difference_update(addresses)

    def recall(self, name: str) -> Remembered:
        """The deployment is about to run, and keeps its own state from now on."""
        # A new name may stand for old engines, whose KV store has the KV of earlier weights.
        remembered = self._absent.pop(name, None) or Remembered(pauses=self._most_pauses)
        if self.is_paused and not remembered.pause:
            return structs.replace(remembered, pause=Pause())
        return remembered

    def keep(self, name: str, remembered: Remembered) -> None:
        """The deployment has ended."""
        self._absent[name] = remembered

    def take_drains(self, addresses: set[Address]) -> set[Address]:
        """Return those that were drained in an absent deployment, which now forgets that."""
        drained = {at for one in self._absent.values() for at in one.cordons()[0]}
        self._absent = {n: one.without_drains_of(addresses) for n, one in self._absent.items()}
        return drained & addresses

    def take_pauses(self, addresses: set[Address] | None = None) -> list[Pause]:
        """Likewise, return the pauses that concern any of these members, or else all."""
        taken = []
        for name, one in self._absent.items():
            if one.pause and (addresses is None or one.pause.addresses() & addresses):
                taken.append(one.pause)
                self._absent[name] = structs.replace(one, pause=None)
        return taken

    def report(self, states: Iterable[DeploymentState]) -> None:
        """Say what is in force in these new deployments that their settings do not show."""
        where = self._store.path if self._store else "memory"
        for state in states:
            if words := Remembered.of(state).in_words():
                log.warning("remembered in %s for deployment %s: %s", where, state.name, words)
        for name, one in self._absent.items():
            if words := one.in_words():
                log.warning("kept in %s until deployment %s is back: %s", where, name, words)

    def save(self, running: dict[str, Remembered]) -> None:
        self._most_pauses = max([self._most_pauses, *(one.pauses for one in running.values())])
        if self._store:
            to_resume = sorted(map(str, self.to_unpause))
            deployments = self._absent | running
            self._store.save(
                Content(deployments=deployments, paused=self.is_paused, to_resume=to_resume)
            )

    async def why_unsaved(self) -> str:
        return await self._store.why_unsaved() if self._store else _NO_PORT

    def close(self) -> None:
        for file in (self._store, self.ledger):
            if file:
                file.close()
