"""Sending heartbeats to every address that the proxies' host names resolve to."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator, Sequence

from registry.address import Address
from registry.announcer import Announcer

log = logging.getLogger(__name__)

LOOK_UP_INTERVAL = 5.0


class Announcers:
    """Runs one `Announcer` for each address of the given names, and follows changes in DNS."""

    def __init__(
        self,
        names: Sequence[Address],
        create: Callable[[Address], Announcer],
        on_gone: Callable[[Address], None] = lambda peer: None,
    ) -> None:
        self._names = names
        self._create = create
        self._on_gone = on_gone
        self._found: dict[Address, set[Address]] = {}  # by name
        self._running: dict[Address, tuple[Announcer, asyncio.Task[None]]] = {}

    def __iter__(self) -> Iterator[Announcer]:
        return (announcer for announcer, _ in self._running.values())

    def __len__(self) -> int:
        return len(self._running)

    def unresolved(self) -> list[Address]:
        return [name for name in self._names if not self._found.get(name)]

    def announce_now(self) -> None:
        for announcer in self:
            announcer.announce_now()

    async def run(self) -> None:
        """Run until cancelled. Each announcer then says goodbye to its proxy."""
        async with asyncio.TaskGroup() as self._tasks:
            for name in self._names:
                self._tasks.create_task(self._follow(name))

    async def _follow(self, name: Address) -> None:
        is_failing = False
        while True:
            try:
                self._found[name], is_failing = await look_up(name), False
            except OSError as error:
                # We keep the old addresses, so that a DNS outage does not cost us healthy proxies.
                if not is_failing:
                    log.warning("cannot look up %s: %s; still trying", name.host, error.strerror)
                is_failing = True
            self._match_found()
            await asyncio.sleep(LOOK_UP_INTERVAL)

    def _match_found(self) -> None:
        wanted = {peer: None for name in self._names for peer in self._found.get(name, ())}
        for peer in self._running.keys() - wanted:
            log.info("%s is no longer an address of a proxy's name", peer)
            self._running.pop(peer)[1].cancel()
            self._on_gone(peer)
        for peer in wanted:
            if peer not in self._running:
                announcer = self._create(peer)
                self._running[peer] = announcer, self._tasks.create_task(announcer.run())


async def look_up(name: Address) -> set[Address]:
    """Resolve a name. If it has IPv4 addresses, ignore IPv6, so as not to register twice."""
    found = await asyncio.to_thread(socket.getaddrinfo, name.host, None, type=socket.SOCK_STREAM)
    family = min(entry[0] for entry in found)
    return {Address(str(entry[4][0]), name.port) for entry in found if entry[0] == family}
