"""Notes and questions, in both directions between a supervisor and one of its workers.

They are pickled, since both ends are one program and no one else can reach the socket pair.
"""

import asyncio
import contextlib
import inspect
import itertools
import logging
import pickle
import socket
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Generic, TypeVar

from pd_proxy.doors.channel import Channel
from proxy_core.tasks import spawn

log = logging.getLogger(__name__)

A = TypeVar("A")

_NOTE = 0
_POLL = 0.005
# The number of a question, and its negative for the answer. Then the pickle.
_Frame = tuple[int, bytes]


class Question(Generic[A]):
    """A message that gets an answer of this type."""


class Gone(Exception):
    """The other process has ended, or a bug has kept it from answering."""


class Control:
    """One end. Messages are handled in the order in which they were sent."""

    def __init__(self, channel: Channel[_Frame]) -> None:
        self._channel, self._frames = channel, aiter(channel)
        self._numbers = itertools.count(1)
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self.is_closed = False

    @classmethod
    async def over(cls, sock: socket.socket) -> "Control":
        return cls(await Channel.over(sock, _Frame))

    @property
    def unsent_bytes(self) -> int:
        return self._channel.unsent_bytes

    def tell(self, note: object) -> None:
        self._send(_NOTE, note)

    async def ask(self, question: Question[A]) -> A:
        """Raises Gone."""
        if self.is_closed:
            raise Gone
        number = next(self._numbers)
        answer: asyncio.Future[A] = asyncio.get_running_loop().create_future()
        self._asked[number] = answer
        self._send(number, question)
        try:
            return await answer
        finally:
            del self._asked[number]

    async def first_note(self) -> object:
        """Call this before `run`. Returns None if the other process has ended."""
        frame = await anext(self._frames, None)
        return frame and pickle.loads(frame[1])

    async def run(self, handle: Callable[[object], object]) -> None:
        """Go on until the other process ends. `handle` returns an answer, or an awaitable."""
        try:
            async for number, data in self._frames:
                message = pickle.loads(data)
                if number < 0:
                    self._settle(-number, message)
                else:
                    with self._guarded(number):
                        self._answer(number, handle(message))
        finally:
            self.is_closed = True
            for task in self._answering:
                task.cancel()
            for number in self._asked:
                self._settle(number, Gone())

    async def flush(self) -> None:
        while self._channel.unsent_bytes:
            await asyncio.sleep(_POLL)

    def close(self) -> None:
        self._channel.close()

    def _settle(self, number: int, answer: object) -> None:
        if (waiting := self._asked.get(number)) and not waiting.done():
            if isinstance(answer, Gone):
                waiting.set_exception(answer)
            else:
                waiting.set_result(answer)

    def _answer(self, number: int, answer: object) -> None:
        if inspect.isawaitable(answer):
            self._answering.add(task := spawn(self._answer_later(number, answer)))
            task.add_done_callback(self._answering.discard)
        elif number != _NOTE:
            self._send(-number, answer)

    async def _answer_later(self, number: int, answer: Awaitable[object]) -> None:
        with self._guarded(number):
            self._answer(number, await answer)

    @contextlib.contextmanager
    def _guarded(self, number: int) -> Iterator[None]:
        try:
            yield
        except Exception:
            # All workers get the same heartbeats, so stopping would stop them all.
            log.exception("bug while handling a message of another process")
            self._answer(number, Gone())

    def _send(self, number: int, message: object) -> None:
        self._channel.send((number, pickle.dumps(message)))
