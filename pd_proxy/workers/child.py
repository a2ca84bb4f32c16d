"""One worker's process, as its supervisor sees it."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack

from pd_proxy.workers.connections import Dealer, Inlet
from pd_proxy.workers.control import Control, Gone
from pd_proxy.workers.messages import Descriptors, Drain
from proxy_core.tasks import spawn
from registry import clock

# These stay blocked until the worker can handle them, so that an early Ctrl-C prints no traceback.
SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_TIME_TO_EXIT = 5.0
_POLL = 0.005


class Child:
    """It is handed connections while it is ready, answers our checks, and wants them."""

    def __init__(
        self,
        number: int,
        process: subprocess.Popen[bytes],
        control: Control,
        hub_socket: socket.socket,
        inlets: dict[Dealer, Inlet],
        descriptors: Descriptors,
    ) -> None:
        self.number, self.control = number, control
        self.hub_socket, self.descriptors = hub_socket, descriptors
        self.is_ready = self.is_silent = self.is_retiring = False
        self.why_not_started = ""
        self._process, self._inlets = process, inlets
        self._left: set[Dealer] = set()
        self._draining: asyncio.Task[None] | None = None

    def __str__(self) -> str:
        return f"worker {self.number} (pid {self._process.pid})"

    def note_ready(self) -> None:
        self.is_ready = True
        self._take_turns()

    def note_silence(self, is_silent: bool) -> None:
        if is_silent != self.is_silent:
            self.is_silent = is_silent
            self._take_turns()

    def note_not_started(self, why: str) -> None:
        self.why_not_started = why

    def retire(self) -> None:
        self.is_retiring = True
        self._left.update(self._inlets)
        self._take_turns()

    def leave(self, dealer: Dealer) -> None:
        self._left.add(dealer)
        self._take_turns()

    def takes_from(self, dealer: Dealer) -> bool:
        return self.is_ready and not self.is_silent and dealer not in self._left

    async def drain(self, is_behind_balancer: bool) -> None:
        """The clients of one that retires alone can go to its siblings, as through a balancer."""

        async def ask() -> None:
            with contextlib.suppress(Gone):
                await self.control.ask(Drain(is_behind_balancer or self.is_retiring))

        self._draining = self._draining or spawn(ask())
        await asyncio.shield(self._draining)

    def kill(self) -> None:
        self._process.kill()

    async def ending(self) -> str:
        """Its `control` has closed. Wait for the process to end too, and say how it did."""
        deadline = clock.now() + _TIME_TO_EXIT
        while (status := self._process.poll()) is None:
            if clock.now() > deadline:
                self.kill()
            await asyncio.sleep(_POLL)
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    def _take_turns(self) -> None:
        for dealer, inlet in self._inlets.items():
            (dealer.include if self.takes_from(dealer) else dealer.skip)(inlet)
            if self.is_silent or self.is_retiring:
                dealer.take_back(inlet)


@contextlib.asynccontextmanager
async def started(number: int, http: Dealer, telemetry: Dealer | None) -> AsyncIterator[Child]:
    """Raises OSError. The process does not outlive the block."""
    async with AsyncExitStack() as stack:
        inlets = {one: stack.enter_context(one.new_inlet()) for one in (http, telemetry) if one}
        # We close its ends of these at once, so that we notice when it ends.
        with contextlib.ExitStack() as theirs:
            (control_socket, its_control), (hub_socket, its_hub) = (
                (stack.enter_context(ours), theirs.enter_context(its).fileno())
                for ours, its in (socket.socketpair(), socket.socketpair())
            )
            its_telemetry = inlets[telemetry].fileno() if telemetry else None
            descriptors = Descriptors(its_hub, inlets[http].fileno(), its_telemetry)
            process = _spawn(its_control, [one for one in descriptors if one is not None])
        stack.callback(process.wait)
        stack.callback(process.kill)
        control = stack.enter_context(contextlib.closing(await Control.over(control_socket)))
        yield Child(number, process, control, hub_socket, inlets, descriptors)


def _spawn(control: int, others: Sequence[int]) -> subprocess.Popen[bytes]:
    # It must import the very packages that we have, whatever is in the current directory.
    command = [sys.executable, "-P", "-m", __package__ or "", str(control)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, env=environment, pass_fds=[control, *others]
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
