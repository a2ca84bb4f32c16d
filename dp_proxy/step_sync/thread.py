"""A thread that has its own event loop, and whose death must stop the process."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import uvloop

log = logging.getLogger(__name__)


class LoopThread:
    """Runs one job on a second event loop, and posts calls between that loop and its caller's."""

    def __init__(self, name: str) -> None:
        self.loop = uvloop.new_event_loop()
        self.stopping: asyncio.Future[None] = self.loop.create_future()
        self._name = name

    async def run(self, job: Callable[[], Awaitable[None]]) -> None:
        """Run the job in the thread until cancelled. Raise if the job ends before that.

        The job must return once `stopping` is done.
        """
        self._home = asyncio.get_running_loop()
        ended = asyncio.Event()

        def work() -> None:
            try:
                self.loop.set_exception_handler(self._die)
                self.loop.run_until_complete(job())
            finally:
                self.post_home(ended.set)

        thread = threading.Thread(target=work, name=self._name, daemon=True)
        thread.start()
        try:
            await ended.wait()
            raise RuntimeError(f"the {self._name} died")
        finally:
            self.post(self._stop)
            await ended.wait()
            thread.join()
            self.loop.close()

    def post(self, handle: Callable[..., object], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the thread has ended
            self.loop.call_soon_threadsafe(handle, *arguments)

    def post_home(self, handle: Callable[..., object], *arguments: Any) -> None:
        """Post a call from the thread to the loop that called `run`."""
        self._home.call_soon_threadsafe(handle, *arguments)

    def _stop(self) -> None:
        if not self.stopping.done():
            self.stopping.set_result(None)

    def _die(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        log.error("%s: %s", self._name, context["message"], exc_info=context.get("exception"))
        self._stop()
