"""One call to an engine, from its sending to its end, whichever transport carries it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import TracebackType
from typing import Protocol, Self

from proxy_core.errors import ProxyError
from proxy_core.relay.http import Head, Reply


class Source(Protocol):
    def pause(self) -> None: ...

    def resume(self) -> None: ...


class Leg(ABC):
    """The transport calls `begin`, `push` and `end`. The flow awaits the rest.

    Use it in a `with` block: leaving the block aborts the call if it is still running.
    """

    def __init__(self, peer: str) -> None:
        self.peer = peer
        self.push: Callable[[bytes], None] = self._hold
        self.forward_chunk: Callable[[bytes], None] | None = None
        self._head: Head | None = None
        self._held: list[bytes] = []
        self._ended = False
        self._error: ProxyError | None = None
        self._changed: asyncio.Future[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None

    @abstractmethod
    def pause(self) -> None: ...

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def _abort(self) -> None:
        """Make the engine stop, and send this leg nothing more."""

    def begin(self, head: Head) -> None:
        self._head = head
        self._wake()

    def end(self, error: ProxyError | None = None) -> None:
        if not self._ended:
            self._ended, self._error = True, error
            self._wake()

    def fail(self, error: ProxyError) -> None:
        """End the leg from our side."""
        if not self._ended:
            self._abort()
            self.end(error)

    def set_deadline(self, seconds: float, complaint: str) -> None:
        """Fail after this long, unless the deadline is cleared or replaced by then."""
        self.clear_deadline()
        self._deadline = asyncio.get_running_loop().call_later(
            seconds, lambda: self.fail(ProxyError(504, f"{self.peer} {complaint} in {seconds:g} s"))
        )

    def clear_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    async def head(self) -> Head:
        while self._head is None:
            await self._change()
        return self._head

    async def read(self) -> bytes:
        """What has arrived since the last call; empty at the end of the reply."""
        while not self._held and (self._error or not self._ended):
            await self._change()
        return self._take_held()

    async def reply(self) -> Reply:
        head = await self.head()
        await self._finished()
        return Reply(head, self._take_held())

    async def pump(
        self, push: Callable[[bytes], None], forward_chunk: Callable[[bytes], None] | None
    ) -> None:
        """Have the transport call `push` itself, with no task switch, until the reply ends.

        An HTTP chunk that holds whole, ordinary token events may go to `forward_chunk` instead.
        """
        self.push, self.forward_chunk = push, forward_chunk
        if self._held:
            push(self._take_held())
        await self._finished()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if not self._ended:
            self._abort()
            self.end()
        self.clear_deadline()
        # `push` is a cycle through this leg, which would keep the request alive until a full GC.
        self.push = _discard

    def _hold(self, data: bytes) -> None:
        self._held.append(data)
        self._wake()

    def _take_held(self) -> bytes:
        data = b"".join(self._held)
        self._held.clear()
        return data

    async def _finished(self) -> None:
        while self._error or not self._ended:
            await self._change()

    async def _change(self) -> None:
        if self._error:
            raise self._error
        self._changed = asyncio.get_running_loop().create_future()
        await self._changed

    def _wake(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)


def _discard(data: bytes) -> None:
    pass
