"""One worker's dealings with all the others, of its own door and of the rest."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from pd_proxy.doors.carrier import Carrier, Kept, Post
from pd_proxy.doors.letters import Answers, Letters, encoded
from pd_proxy.doors.messages import (
    EVERYONE,
    End,
    Envelope,
    Item,
    Letter,
    Signer,
    Snapshot,
    Unreadable,
    Worker,
)
from pd_proxy.doors.parts import A, Call, Part, S, Topic
from pd_proxy.doors.touch import FRESH_FOR, LOST_AFTER, Touch
from pd_proxy.doors.view import View
from proxy_core.tasks import running
from registry import clock
from registry.counter import ThrottledCounter

log = logging.getLogger(__name__)

TICK = 0.05
# Everyone hears every tick. So a large service ticks more slowly, and says more each time.
_TICK_FOR_EACH_WORKER, _LONGEST_TICK = 0.005, 0.2
# However often we are hurried, this much time lies between two snapshots.
SHORTEST_GAP = 0.002
_MOST_GONE = 2**14


def tick_among(workers: int) -> float:
    return min(max(TICK, workers * _TICK_FOR_EACH_WORKER), _LONGEST_TICK)


class Doors:
    """With no carrier there are no others, and we are always CURRENT."""

    def __init__(
        self, me: Worker, signer: Signer, carrier: Carrier | None, has_siblings: bool = False
    ) -> None:
        self.me, self.has_siblings = me, has_siblings
        self.is_shared = carrier is not None
        self.secret = signer.secret
        self.view = View(me)
        self.unreadable = ThrottledCounter(log, *Unreadable.KINDS)
        self._signer, self._carrier = signer, carrier
        self._letters = Letters(self.hurry)
        self._number = 0  # of our latest message
        self._last_letters: dict[str, int] = {}  # the number of each worker's latest
        self._gone: deque[str] = deque()  # we keep theirs too, or a call could be replayed
        self._timer: asyncio.TimerHandle | None = None
        self._sent_at, self._due_at, self._is_urgent = -math.inf, math.inf, False
        self._before_tick: list[Callable[[], None]] = []
        self._waiters: list[asyncio.Future[None]] = []

    # What we know.

    def touch(self, now: float) -> Touch:
        return self.view.touch(now) if self.is_shared else Touch.CURRENT

    def why_out_of_touch(self, now: float) -> str:
        """Return "" if we are CURRENT."""
        if self.touch(now) is Touch.CURRENT:
            return ""
        return self.view.contact.error or f"the shared state is over {FRESH_FOR:g} s old"

    @property
    def others(self) -> list[Worker]:
        return self.view.others

    def lost(self, now: float) -> dict[Worker, float]:
        """Return those that fell silent, and may still be serving, with the seconds since."""
        return self.view.lost(now)

    async def caught_up(self, within: float = FRESH_FOR) -> Touch:
        """Wait while we are STARTING or WAKING."""
        deadline = clock.now() + within
        while (touch := self.touch(now := clock.now())) in (Touch.STARTING, Touch.WAKING):
            if now >= deadline:
                break
            await self._news()
        return touch

    # Sharing. Add all parts, listeners and answers before `running`.

    def add(self, part: Part[Any]) -> None:
        self.view.add(part)

    def listen(self, topic: Topic[S], hear: Callable[[Worker, S], None]) -> None:
        self._letters.listen(topic, hear)

    def answer(self, call: Call[S, A], answer: Callable[[Worker, S], Awaitable[A]]) -> None:
        """A question that has to be asked again gets the same answer, unless that was large."""
        self._letters.answer(call, answer)

    def before_each_tick(self, callback: Callable[[], None]) -> None:
        """What the callback sends leaves with that tick."""
        self._before_tick.append(callback)

    def send(self, topic: Topic[S], event: S, to: str = EVERYONE) -> None:
        """`to` is the id of a worker or a door. The event leaves with the next tick, or `hurry`."""
        if self._timer:
            self._letters.add(to, Item(topic.name, encoded(event)))

    def hurry(self) -> None:
        """Say what has changed now, and not at the next tick."""
        if self._timer and (at := self._sent_at + SHORTEST_GAP) < self._due_at:
            self._timer.cancel()
            self._tick_at(at)

    async def ask(
        self, call: Call[S, A], question: S, to: str = EVERYONE, within: float = LOST_AFTER + 2
    ) -> Answers[A]:
        """Ask the other live workers whose ids begin with `to`, also those that come meanwhile.

        Each has heard our snapshot of this moment before it answers, and we hear its own first.
        The default time is enough for one that has died to be lost. While we are CUT_OFF, only
        our siblings are waited for.
        """
        if not self.is_shared:
            return Answers({}, [], is_complete=True)
        open_call, deadline = self._letters.open_call(call, question), clock.now() + within
        is_local, before, self._is_urgent = to.startswith(self.me.door_id), self._number, True
        self.hurry()
        try:
            while True:
                now, answers = clock.now(), open_call.answers
                silent = [w for w in self.others if w.id.startswith(to) and w not in answers]
                is_cut_off = self.touch(now) is Touch.CUT_OFF
                is_complete = is_local or (self.view.number_back > before and not is_cut_off)
                awaited = [w for w in silent if w.door_id == self.me.door_id or not is_cut_off]
                if now >= deadline or (not awaited and (is_complete or is_cut_off)):
                    return Answers(answers, silent, is_complete)
                for worker in open_call.due(awaited, now):
                    self._letters.add(worker.id, open_call.item)
                    self.hurry()
                await self._news()
        finally:
            self._letters.close_call(open_call)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leave this only when no request is open, since the others take that for granted."""
        if not self._carrier:
            yield
            return
        async with running(self._carrier.run(self)):
            self._tick_at(clock.now())
            try:
                yield
            finally:
                if self._timer:
                    self._timer.cancel()
                self._timer = None
                self._letters.close()
            self._send_all(self._carrier, End.LEFT)
            await self._carrier.flush()

    # What the carrier calls.

    def connect(self, kept: list[Kept]) -> None:
        for message, age in kept:
            with self._guarded():
                envelope = self._signer.open(message)
                if isinstance(envelope.content, Snapshot):
                    self.view.hear_kept(envelope.number, envelope.content, age, clock.now())
        self.view.note_connected()
        self.hurry()

    def receive(self, message: bytes) -> None:
        with self._guarded():
            self._hear(self._signer.open(message))
        if self._waiters:
            self._tell_news()

    def disconnect(self, why: str) -> None:
        self._is_urgent |= self.view.contact.is_connected
        self.view.contact.note_disconnected(why)
        self.hurry()

    def _hear(self, envelope: Envelope) -> None:
        content, number, view = envelope.content, envelope.number, self.view
        if isinstance(content, Letter):
            sender = view.live(envelope.sender)
            is_new = number > self._last_letters.get(envelope.sender, 0)
            if sender and is_new and self.me.id.startswith(envelope.to):
                self._last_letters[sender.id] = number
                self._letters.deliver(sender, content.items)
        elif envelope.sender != self.me.id:
            view.hear(number, content, clock.now())
        elif self._carrier:
            for worker_id in view.hear_own(number, clock.now()):
                self._carrier.delete(worker_id)
                self._gone.append(worker_id)
            while len(self._gone) > _MOST_GONE:
                if not view.live(worker_id := self._gone.popleft()):
                    self._last_letters.pop(worker_id, None)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            self.unreadable.add(error.kind, f"a message in the store is ignored: {error}")
        except Exception:
            # Every door gets the same message, so stopping would stop them all.
            log.exception("bug while hearing another worker")

    def _tick_at(self, at: float) -> None:
        self._due_at = at
        self._timer = asyncio.get_running_loop().call_later(at - clock.now(), self._tick)

    def _tick(self) -> None:
        self._sent_at = clock.now()
        self._tick_at(self._sent_at + tick_among(self.view.count_of_others + 1))
        if self._carrier:
            self._send_all(self._carrier)
        self._tell_news()

    def _send_all(self, carrier: Carrier, end: End | None = None) -> None:
        def post(to: str, content: Snapshot | Letter, kept_as: str = "") -> None:
            self._number += 1
            message = self._signer.sign(Envelope(self.me.id, self._number, to, content))
            carrier.post(Post(message, to, kept_as))

        def post_snapshot(is_urgent: bool, end: End | None) -> None:
            if snapshot := self.view.say(self._number + 1, clock.now(), is_urgent, end):
                post(EVERYONE, snapshot, self.me.id)

        for callback in self._before_tick:
            callback()
        post_snapshot(self._is_urgent, None)
        self._is_urgent = False
        for to, items in self._letters.take_outbox().items():
            if self.view.count_of_others:
                post(to, Letter(items))
        if end:
            post_snapshot(True, end)

    async def _news(self) -> None:
        """Wait for the next message or tick."""
        self._waiters.append(future := asyncio.get_running_loop().create_future())
        await future

    def _tell_news(self) -> None:
        waiters, self._waiters = self._waiters, []
        for future in waiters:
            if not future.done():
                future.set_result(None)
