"""Events and calls between workers."""

import asyncio
import itertools
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, Generic, NamedTuple

from msgspec import DecodeError, Raw, msgpack

from pd_proxy.doors.messages import Item, Unreadable, Worker
from pd_proxy.doors.parts import A, Call, S, Topic
from proxy_core.tasks import spawn

_ASK_AGAIN_AFTER = 1.0
# Over a slow store a question is asked again while its answer is on its way. So we keep the latest
# answers. A large one is a report, which is harmless to make again.
_MOST_KEPT, _LARGEST_KEPT = 512, 2**13


class Answers(NamedTuple, Generic[A]):
    """The outcome of a call. It does not include the caller."""

    by_worker: dict[Worker, A]
    silent: list[Worker]  # they count as live, but have not answered
    # Unless this is set, our own snapshot has not come back, and there may be unknown workers.
    is_complete: bool


class OpenCall(Generic[A]):
    """A question that we are asking."""

    def __init__(self, item: Item, decode: Callable[[Raw], A]) -> None:
        self.item = item
        self.answers: dict[Worker, A] = {}
        self._decode = decode
        self._asked_at: dict[Worker, float] = {}

    def due(self, workers: list[Worker], now: float) -> list[Worker]:
        """Return those of these that are to be asked now. A letter can be lost."""
        since = now - _ASK_AGAIN_AFTER
        due = [one for one in workers if self._asked_at.get(one, -math.inf) < since]
        self._asked_at |= dict.fromkeys(due, now)
        return due

    def note_answer(self, worker: Worker, body: Raw) -> None:
        self.answers[worker] = self._decode(body)


class Letters:
    """Gathers what is to be sent, and passes on what arrives."""

    def __init__(self, hurry: Callable[[], None]) -> None:
        self._hurry = hurry
        self._outbox: defaultdict[str, list[Item]] = defaultdict(list)
        self._listeners: dict[str, Callable[[Worker, Item], None]] = {}
        self._calls: dict[int, OpenCall[Any]] = {}
        self._call_numbers = itertools.count(1)
        self._answering: dict[tuple[Worker, int], asyncio.Task[None]] = {}
        self._answered: dict[tuple[Worker, int], Item] = {}

    def listen(self, topic: Topic[S], hear: Callable[[Worker, S], None]) -> None:
        self._listeners[topic.name] = lambda worker, item: hear(worker, topic.decode(item.body))

    def answer(self, call: Call[S, A], answer: Callable[[Worker, S], Awaitable[A]]) -> None:
        async def answering(worker: Worker, question: S, number: int) -> None:
            try:
                item = Item("", encoded(await answer(worker, question)), number)
            finally:
                del self._answering[worker, number]
            if len(item.body) <= _LARGEST_KEPT:
                self._answered[worker, number] = item
            if len(self._answered) > _MOST_KEPT:
                del self._answered[next(iter(self._answered))]
            self.add(worker.id, item)
            self._hurry()

        def hear(worker: Worker, item: Item) -> None:
            if kept := self._answered.get(key := (worker, item.call)):
                self.add(worker.id, kept)
            elif key not in self._answering:
                question = call.question.decode(item.body)
                self._answering[key] = spawn(answering(worker, question, item.call))

        self._listeners[call.question.name] = hear

    def add(self, to: str, item: Item) -> None:
        self._outbox[to].append(item)

    def take_outbox(self) -> dict[str, list[Item]]:
        outbox, self._outbox = self._outbox, defaultdict(list)
        return outbox

    def open_call(self, call: Call[S, A], question: S) -> OpenCall[A]:
        item = Item(call.question.name, encoded(question), next(self._call_numbers))
        self._calls[item.call] = one = OpenCall(item, call.decode_answer)
        return one

    def close_call(self, call: OpenCall[Any]) -> None:
        del self._calls[call.item.call]

    def deliver(self, sender: Worker, items: list[Item]) -> None:
        """A topic of a later release is passed over."""
        try:
            for item in items:
                if listener := self._listeners.get(item.topic):
                    listener(sender, item)
                elif not item.topic and (call := self._calls.get(item.call)):
                    call.note_answer(sender, item.body)
        except DecodeError as error:
            raise Unreadable("malformed", f"a letter cannot be read: {error}") from None

    def close(self) -> None:
        for task in self._answering.values():
            task.cancel()


def encoded(value: object) -> Raw:
    return Raw(msgpack.encode(value))
