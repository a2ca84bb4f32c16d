"""The monitor thread: reads step announcements, applies the rules, sends idle requests.

It has its own event loop and connections, so that a wake-up never queues behind tokens. The
socket, the rules and the sender belong to it; the main loop only posts messages to it.
"""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import uvloop

from dp_proxy.step_sync.idle_sender import IdleSender
from dp_proxy.step_sync.rules import Idle, StepSync
from registry import sockets
from registry.address import Address
from registry.messages import BadMessage, decode_step
from registry.tally import Tally

log = logging.getLogger(__name__)

_TIMER_RESOLUTION = 0.001
_LAST_STEP_WAIT = 0.15
_LAST_STEP_WAITS = 10


class Monitor:
    def __init__(
        self, steps: sockets.Socket, rules: StepSync, sender: IdleSender, send_idles: bool
    ) -> None:
        self.steps_heard = 0
        self.dropped = Tally(log, *BadMessage.KINDS)
        self._socket = steps
        self._rules = rules
        self._sender = sender
        self._send_idles = send_idles
        self.idles_forbidden = False
        self._loop = uvloop.new_event_loop()
        self._stopped: asyncio.Future[None] = self._loop.create_future()
        self._timer: asyncio.Handle | None = None
        self._timer_due = math.inf

    # Called from the main loop.

    async def run(
        self, on_stranger: Callable[[Address], None], on_stepping: Callable[[bool], None]
    ) -> None:
        """Run the thread until cancelled. If it dies, raise: a group without it would hang.

        `on_stepping` hears true at the first step, and false when the last has been seen through.
        """
        main_loop = asyncio.get_running_loop()
        self._on_stranger: Callable[[Address], object]
        self._on_stranger = lambda rank: main_loop.call_soon_threadsafe(on_stranger, rank)
        self._on_stepping: Callable[[bool], object]
        self._on_stepping = lambda now: main_loop.call_soon_threadsafe(on_stepping, now)
        ended = asyncio.Event()

        def work() -> None:
            try:
                self._loop.set_exception_handler(self._die)
                self._loop.run_until_complete(self._watch())
            finally:
                main_loop.call_soon_threadsafe(ended.set)

        thread = threading.Thread(target=work, name="step-sync", daemon=True)
        thread.start()
        try:
            await ended.wait()
            raise RuntimeError("the step-sync monitor died")
        finally:
            self._post(self._stop)
            await ended.wait()
            thread.join()
            self._loop.close()

    def set_ranks(self, ranks: list[Address]) -> None:
        self._post(self._rules.set_ranks, ranks)

    def expect_steps(self) -> None:
        self._post(self._rules.expect_steps)

    def set_busy(self, rank: Address, busy: bool) -> None:
        self._post(self._rules.set_busy, rank, busy, time.monotonic())

    def forbid_idles(self) -> None:
        """For as long as the process runs. Set from this thread, so that no step can be sooner."""
        self.idles_forbidden = self.idles_forbidden or self._send_idles
        self._send_idles = False

    def count_step(self, rank: Address) -> None:
        self._post(self._count_step, rank)

    def _post(self, handle: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the thread has ended
            self._loop.call_soon_threadsafe(self._apply, handle, *arguments)

    # Called in the monitor thread.

    async def _watch(self) -> None:
        self._inbox = sockets.Inbox(self._socket, self._receive)
        try:
            await self._stopped
            await self._see_last_steps_through()
        finally:
            self._send_idles = False
            self._inbox.close()
            await self._sender.close()

    async def _see_last_steps_through(self) -> None:
        # A rank left waiting in a step that only we have heard of would hang the next proxy.
        heard = 0
        for _ in range(_LAST_STEP_WAITS):
            if self.steps_heard == heard:
                self._on_stepping(False)
                return
            heard = self.steps_heard
            await asyncio.sleep(_LAST_STEP_WAIT)

    def _stop(self) -> None:
        if not self._stopped.done():
            self._stopped.set_result(None)

    def _die(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        log.error("step sync: %s", context["message"], exc_info=context.get("exception"))
        self._stop()

    def _apply(self, handle: Callable[..., None], *arguments: Any) -> None:
        handle(*arguments)
        self._plan()

    def _receive(self, frames: list[bytes]) -> None:
        try:
            rank = decode_step(frames)
        except BadMessage as bad:
            self.dropped.add(bad.kind, f"dropped a step announcement, {bad.kind}: {bad}")
            return
        if self._rules.knows(rank):
            self._apply(self._count_step, rank)
        else:
            self._on_stranger(rank)

    def _count_step(self, rank: Address) -> None:
        if self._rules.knows(rank):
            self.steps_heard += 1
            if self.steps_heard == 1:
                self._on_stepping(True)
                if self.idles_forbidden:
                    log.warning(
                        "ranks announce steps, but an idle request would crash their KV connector, "
                        "so none is sent; unless they run dummy batches, a lone request will hang"
                    )
            self._rules.announced(rank, time.monotonic())

    def _idle_done(self, idle: Idle, answered: bool) -> None:
        if answered:
            self._rules.idle_answered(idle, time.monotonic())
        else:
            self._rules.idle_failed(idle, time.monotonic())
        self._plan()

    def _plan(self) -> None:
        due = self._rules.next_due() if self._send_idles else None
        if due is None or due >= self._timer_due:
            return
        if self._timer:
            self._timer.cancel()
        self._timer_due = due
        wait = due - time.monotonic()
        self._timer = self._loop.call_later(wait if wait > _TIMER_RESOLUTION else 0, self._wake)

    def _wake(self) -> None:
        # The loop's timers cannot wait for less than a millisecond, and the usual grace is less.
        if 0 < (wait := self._timer_due - time.monotonic()) <= _TIMER_RESOLUTION:
            time.sleep(wait)
        # Whoever has announced in the meantime needs no waking.
        self._inbox.drain()
        self._timer, self._timer_due = None, math.inf
        if self._send_idles:
            for idle in self._rules.take_due(time.monotonic()):
                self._sender.send(idle, self._idle_done)
            self._plan()
