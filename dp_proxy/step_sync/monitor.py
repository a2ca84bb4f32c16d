"""The monitor thread: it receives step announcements, applies the rules, and sends idle requests.

The thread has its own event loop and connections, so that a wake-up never queues behind tokens.
It owns the step socket, the peer channel, the rules, the deduplicator and the idle sender.

The two loops post calls to each other: see `Monitor`'s public methods and `MonitorListener`. Three
things are shared directly instead:

- The main loop reads the thread's counters, and whether the ranks announce steps, without a lock.
- `forbid_idles` sets two flags from the main loop, without a lock.
- The thread calls `on_wake_up` and the idle sender's `may_have_key` itself, so those functions
  must be thread-safe.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from dp_proxy.step_sync.deduplicator import NotifyDeduplicator
from dp_proxy.step_sync.idle_sender import IdleSender
from dp_proxy.step_sync.peer_channel import PeerChannel
from dp_proxy.step_sync.peer_messages import PeerState, Progress
from dp_proxy.step_sync.rank_steps import Idle
from dp_proxy.step_sync.rules import StepSync
from dp_proxy.step_sync.thread import LoopThread
from registry import clock, sockets
from registry.address import Address
from registry.counter import ThrottledCounter
from registry.messages import BadMessage, Step, decode_step

log = logging.getLogger(__name__)

_TIMER_RESOLUTION = 0.001
_TICK = 0.25
_LAST_STEP_WAIT = 0.15
_LAST_STEP_WAITS = 10
_NO_TOTALS = {"busy_steps": 0, "idle_steps": 0, "idle_requests": 0}


class MonitorListener(Protocol):
    """The events that the monitor thread reports. Each method is called on the main loop."""

    def stranger_stepped(self, step: Step) -> None:
        """A rank that the monitor does not know has announced a step."""

    def set_stepping(self, stepping: bool) -> None:
        """Called with True at the first step, and with False at exit if no rank is in a step."""

    def set_stuck(self, missing: list[str] | None) -> None:
        """The group is stuck without the `missing` ranks. None means that it has recovered."""

    def set_peers(self, peers: list[PeerState]) -> None:
        """A peer has joined, left, or changed its state."""


class Monitor:
    """Runs step sync in its own thread, and is the main loop's interface to that thread."""

    def __init__(
        self,
        steps: sockets.Socket,
        rules: StepSync,
        deduplicator: NotifyDeduplicator,
        sender: IdleSender,
        channel: PeerChannel | None,
        send_idles: bool,
        on_wake_up: Callable[[float], None],
    ) -> None:
        """The thread calls `on_wake_up` with the seconds from a step to its idle requests."""
        self.steps_heard = 0
        self._totals: dict[Address, dict[str, int]] = {}
        self._on_wake_up = on_wake_up
        self._unanswered_since: float | None = None
        self.idles_forbidden = False
        self.dropped = ThrottledCounter(log, *BadMessage.KINDS)
        self._socket = steps
        self._rules = rules
        self._deduplicator = deduplicator
        self._sender = sender
        self._channel = channel
        self._send_idles = send_idles
        self._thread = LoopThread("step-sync monitor")
        self._posted: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._timer: asyncio.Handle | None = None
        self._timer_due = math.inf
        self._will_act = self._has_warned_of_flag = False
        self._stuck_without: list[str] | None = None

    # Called from the main loop.

    async def run(self, listener: MonitorListener) -> None:
        """Run the thread until cancelled. If it dies, raise: a group without it would hang."""
        self._listener = listener
        await self._thread.run(self._watch)

    def totals(self, rank: Address) -> dict[str, int]:
        """The rank's counts, under the names that both /status and heartbeats use."""
        return dict(self._totals.get(rank, _NO_TOTALS))

    def set_ranks(self, ranks: list[Address]) -> None:
        self._post(self._set_ranks, ranks)

    def expect_steps(self) -> None:
        self._post(self._rules.counts.expect_steps)

    def suspect_steps(self) -> None:
        self._post(self._rules.counts.suspect_steps)

    def doubt_counts(self) -> None:
        self._post(self._rules.counts.doubt, clock.now())

    def dispatched(self, rank: Address, limit: float) -> None:
        self._post_request(self._rules.dispatched, rank, limit, clock.now())

    def emptied(self, rank: Address) -> None:
        self._post_request(self._emptied, rank, clock.now())

    def forbid_idles(self) -> None:
        """Send no more idle requests for as long as the process runs.

        The flags are set directly, because a step announcement could overtake a posted call.
        """
        if self._send_idles:
            log.warning(
                "a request says that idle requests would crash these ranks (X-Lockstep-No-Idle), "
                "so none is sent until this proxy restarts"
            )
            self.idles_forbidden, self._send_idles = True, False
            self._post(self._sender.drop_fillers)

    def count_step(self, step: Step) -> None:
        self._post(self._count_step, step)

    def tell_peers(self, peer_state: PeerState) -> None:
        if self._channel:
            self._post(self._channel.set_own_state, peer_state)

    def introduce(self, source: Address, peers: tuple[Address, ...]) -> None:
        if self._channel:
            self._post(self._channel.introduce, source, peers)

    def _post(self, handle: Callable[..., object], *arguments: Any) -> None:
        self._posted.append((handle, arguments))
        self._thread.post(self._act_soon)

    def _post_request(self, handle: Callable[..., object], *arguments: Any) -> None:
        # Waking the thread is dear, and achieves nothing while it has no rank to wake. It then
        # reads of the request at its next tick, or before the next announcement.
        self._posted.append((handle, arguments))
        if self._send_idles and self._rules.counts.ranks_announce:
            self._thread.post(self._act_soon)

    # Called in the monitor thread.

    async def _watch(self) -> None:
        self._inbox = sockets.Inbox(self._socket, self._receive)
        if self._channel:
            self._channel.start(self._hear_peer, self._peers_changed)
        try:
            while not (await asyncio.wait([self._thread.stopping], timeout=_TICK))[0]:
                self._tick()
            await self._see_last_steps_through()
        finally:
            self._send_idles = False
            self._inbox.close()
            if self._channel:
                self._channel.close()
            await self._sender.close()

    async def _see_last_steps_through(self) -> None:
        # A rank left waiting in a step that only we have heard of would hang the next proxy.
        heard = 0
        for _ in range(_LAST_STEP_WAITS):
            if self.steps_heard == heard:
                if self._rules.counts.is_settled():
                    self._thread.post_home(self._listener.set_stepping, False)
                return
            heard = self.steps_heard
            await asyncio.sleep(_LAST_STEP_WAIT)

    def _tick(self) -> None:
        self._run_posted()
        # If this thread was frozen, unread announcements would make the group look stalled.
        self._inbox.drain(everything=True)
        self._sender.tick(_TICK, clock.now())
        if self._channel:
            self._channel.tick(self._rules.progress(clock.now()))
        self._act()
        # A recount follows a silence of several ticks, so its timer need not be set more often.
        if self._send_idles and (due := self._rules.next_due()) is not None:
            self._set_timer(due)
        missing = self._rules.counts.stuck_without(clock.now()) if self._send_idles else None
        if missing != self._stuck_without:
            self._stuck_without = missing
            self._thread.post_home(self._listener.set_stuck, missing)
        if (likely := self._deduplicator.likely_per_step) and not self._has_warned_of_flag:
            self._has_warned_of_flag = True
            log.warning(
                "--notifies-per-step is evidently wrong: ranks announce each step about %d times. "
                "Set it to their tensor-parallel size",
                likely,
            )

    def _run_posted(self) -> None:
        while self._posted:
            handle, arguments = self._posted.popleft()
            handle(*arguments)

    def _emptied(self, rank: Address, now: float) -> None:
        self._deduplicator.note_real_work(rank)
        self._rules.emptied(rank, now)

    def _receive(self, frames: list[bytes]) -> None:
        try:
            step = decode_step(frames)
        except BadMessage as bad:
            self.dropped.add(bad.kind, f"dropped a step announcement, {bad.kind}: {bad}")
            return
        self._run_posted()
        if not self._count_step(step):
            self._thread.post_home(self._listener.stranger_stepped, step)

    def _count_step(self, step: Step) -> bool:
        """Returns whether the rank is one of ours."""
        if not (rank := self._rules.counts.ranks.get(step.rank)):
            return False
        now = clock.now()
        if steps := self._deduplicator.steps(step.rank, step.number, now):
            if not self.steps_heard:
                self._hear_first_step()
            self.steps_heard += steps
            self._totals[step.rank]["busy_steps" if rank.busy else "idle_steps"] += steps
            self._unanswered_since = self._unanswered_since or now
            self._rules.announced(step.rank, now, steps)
            self._act_soon()
        return True

    def _hear_first_step(self) -> None:
        self._thread.post_home(self._listener.set_stepping, True)
        if self.idles_forbidden:
            log.warning(
                "ranks announce steps, but an idle request would crash their KV connector, "
                "so none is sent; unless they run dummy batches, a lone request will hang"
            )

    def _hear_peer(self, name: str, progress: Progress | None) -> None:
        if progress is None:
            self._rules.lose_peer(name)
        else:
            # Read our ranks' announcements first, or those ranks would seem to lag the peer's.
            self._inbox.drain(everything=True)
            self._rules.hear_peer(name, progress, clock.now())
        self._act_soon()

    def _peers_changed(self, peers: list[PeerState]) -> None:
        self._thread.post_home(self._listener.set_peers, peers)

    def _idle_done(self, idle: Idle, answered: bool) -> None:
        if answered and idle.tokens == 1:
            self._deduplicator.note_idle_answer(idle.rank)
        self._rules.ended(idle, answered, clock.now())
        self._act_soon()

    def _act_soon(self) -> None:
        # The rules run once for all the events that arrive in one turn of the loop.
        if not self._will_act:
            self._will_act = True
            self._thread.loop.call_soon(self._act)

    def _act(self) -> None:
        self._run_posted()
        self._will_act, now = False, clock.now()
        if self._send_idles:
            send, drop = self._rules.take_due(now)
            for filler in drop:
                self._sender.drop(filler)
            for idle in send:
                self._sender.send(idle, self._idle_done)
                self._totals[idle.rank]["idle_requests"] += 1
            self._time_wake_up(send)
            self._set_timer(self._rules.next_wake)
        if self._channel:
            self._channel.share(self._rules.progress(now))

    def _time_wake_up(self, sent: list[Idle]) -> None:
        since, self._unanswered_since, counts = self._unanswered_since, None, self._rules.counts
        steps = [idle.step for idle in sent if idle.tokens == 1]
        if steps and min(steps) <= counts.newest:
            since = counts.newest_at  # these ranks lagged, so the delay includes their grace
        if steps and since:
            self._on_wake_up(clock.now() - since)

    def _set_ranks(self, ranks: list[Address]) -> None:
        self._rules.set_ranks(ranks)
        self._deduplicator.set_ranks(ranks)
        self._totals = {rank: self.totals(rank) for rank in ranks}

    def _set_timer(self, due: float) -> None:
        if due >= self._timer_due:
            return
        if self._timer:
            self._timer.cancel()
        self._timer_due = due
        wait = due - clock.now()
        delay = wait if wait > _TIMER_RESOLUTION else 0
        self._timer = self._thread.loop.call_later(delay, self._wake)

    def _wake(self) -> None:
        # The loop's timers cannot wait for less than a millisecond, and the usual grace is less.
        if 0 < (wait := self._timer_due - clock.now()) <= _TIMER_RESOLUTION:
            time.sleep(wait)
        # A rank that has announced its step in the meantime needs no waking.
        self._inbox.drain()
        self._timer, self._timer_due = None, math.inf
        self._act()
