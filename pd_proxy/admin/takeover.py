"""Letting a later /pause or /resume, made at any worker, stop one that is under way."""

import asyncio
from collections.abc import Coroutine
from typing import TypeVar

from msgspec import Struct

from pd_proxy.fleet.directives import Directives, Key, Kind, Stage
from proxy_core.tasks import spawn

T = TypeVar("T")

TAKEN_OVER = "a later /pause or /resume has taken over"


class Intent(Struct, frozen=True):
    """What one call wants. Calls that want the same both go on."""

    deployments: list[str]
    mode: str = ""  # that of a pause, or "" to resume


def mode_of(directives: Directives, deployment: str) -> str:
    """Return the mode in which its engines are meant to be paused, or "" if they are to run."""
    directive = directives.get(Key(Kind.PAUSE, deployment=deployment))
    is_paused = directive and directive.in_force and directive.stage is not Stage.RESUMING
    return directive.pause.mode if is_paused and directive and directive.pause else ""


class Takeover:
    """Runs each call's work in a task, so that it goes on if its caller hangs up."""

    def __init__(self, directives: Directives) -> None:
        self._directives = directives
        self._running: dict[asyncio.Task[object], Intent] = {}

    def has_overtaken(self, intent: Intent) -> bool:
        return any(mode_of(self._directives, name) != intent.mode for name in intent.deployments)

    async def run(self, intent: Intent, work: Coroutine[None, None, T]) -> T | None:
        """Return None if it was stopped."""
        self._running[task := spawn(work)] = intent
        task.add_done_callback(self._running.pop)
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    async def stop_the_overtaken(self) -> None:
        tasks = [task for task, intent in self._running.items() if self.has_overtaken(intent)]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    def close(self) -> None:
        for task in self._running:
            task.cancel()
