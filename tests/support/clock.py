"""The time of the test's process, which can skip the stretches in which nothing happens.

The proxies, the simulated engines and every event loop, step sync's too, share this time. It runs
as real time does, except under `skipping()`. There it stands still while any thread has work, and
jumps to the next timer once all are idle. A timeout then costs no waiting, and a busy machine
cannot make a lease run out.

Other processes, the kernel and ZeroMQ's pings and redials keep real time.
"""

import asyncio
import contextlib
import contextvars
import itertools
import math
import os
import select
import time
import weakref

import uvloop

# Each jump costs CPU, so timers that are closer together than this fire in the same one.
_SHORTEST_JUMP = 0.005
# If the process is wrongly taken for idle, a message arrives at most this late.
_LONGEST_JUMP = 0.025
# A process that is never idle gets a jump after this many seconds of CPU.
_MOST_WORK = 0.05
_THREADS = "/proc/self/task"


class _Clock:
    """Real time plus an offset, or else a time that stands still."""

    def __init__(self):
        self.loops = weakref.WeakSet()
        self.stands_still = False
        self.read = time.monotonic

    def stand_at(self, moment):
        # Each reading is a hair later than the last, so that events keep their order.
        self.read, self.stands_still = itertools.count(moment, 1e-7).__next__, True
        for loop in self.loops:
            if loop.next_due() <= moment:
                loop.call_soon_threadsafe(loop.arm_timers)

    def run_on(self):
        offset = self.read() - time.monotonic()
        self.read, self.stands_still = lambda: time.monotonic() + offset, False
        for loop in self.loops:
            loop.call_soon_threadsafe(loop.arm_timers)


_clock = _Clock()


def now():
    return _clock.read()


class Loop(uvloop.Loop):
    """uvloop's event loop, on the time of this module."""

    def __init__(self):
        super().__init__()
        self.timers = {}  # when each is due
        self.calls = 0
        _clock.loops.add(self)

    def time(self):
        return now()

    def call_soon(self, callback, *arguments, context=None):
        self.calls += 1
        return super().call_soon(callback, *arguments, context=context)

    def call_later(self, delay, callback, *arguments, context=None):
        if delay <= 0.0005:  # uvloop rounds this to no delay
            return self.call_soon(callback, *arguments, context=context)
        return _Timer(self, delay, callback, arguments, context or contextvars.copy_context())

    def close(self):
        _clock.loops.discard(self)
        super().close()

    def next_due(self):
        return min(list(self.timers.values()), default=math.inf)

    def arm_timers(self):
        moment = now()
        for timer in sorted(self.timers, key=self.timers.get):
            if _clock.stands_still and timer.when() > moment:
                break
            timer.arm(timer.when() - moment)


class _Timer:
    """A timer on our time. One of uvloop's own fires it."""

    def __init__(self, loop, delay, callback, arguments, context):
        self._loop, self._due, self._context = loop, now() + delay, context
        self._call = callback, *arguments
        self._handle = None
        loop.timers[self] = self._due
        if not _clock.stands_still:
            self.arm(delay)

    def when(self):
        return self._due

    def cancelled(self):
        return self._call is None

    def cancel(self):
        self._loop.timers.pop(self, None)
        self._call = None
        self._disarm()

    def arm(self, delay):
        self._disarm()
        self._handle = uvloop.Loop.call_later(self._loop, delay, self._fire, context=self._context)

    def _disarm(self):
        if self._handle:
            self._handle.cancel()
            self._handle = None

    def _fire(self):
        self._handle = None
        # It may have been armed before time began to stand still.
        if not _clock.stands_still or self._due <= now():
            del self._loop.timers[self]
            callback, *arguments = self._call
            callback(*arguments)


def install(monkeypatch):
    monkeypatch.setattr("registry.clock.now", now)
    monkeypatch.setattr("uvloop.new_event_loop", Loop)
    # aiohttp's client must let go of an idle connection before the server's timer closes it.
    monkeypatch.setattr("aiohttp.connector.monotonic", now)


@contextlib.asynccontextmanager
async def skipping():
    """Skip idle time, for as long as the test runs no other process. Only Linux can tell when."""
    if _clock.stands_still or not os.path.isdir(_THREADS):
        yield
        return
    _clock.stand_at(now())
    jumping = asyncio.create_task(_jump_while_alone())
    try:
        yield
    finally:
        jumping.cancel()
        _clock.run_on()
        await asyncio.wait([jumping])


async def advance(seconds):
    """Let so much time pass, and fire the timers that fall due in it."""
    async with skipping():
        await asyncio.sleep(seconds)


def spend(seconds):
    """Under `skipping()`, act as if the caller had blocked the process for so long."""
    if _clock.stands_still:
        _clock.stand_at(now() + seconds)
    else:
        time.sleep(seconds)


async def _jump_while_alone():
    while not _has_child_processes():
        await _until_idle()
        next_due = min(loop.next_due() for loop in _clock.loops)
        jump = min(max(next_due - now(), _SHORTEST_JUMP), _LONGEST_JUMP)
        _clock.stand_at(now() + jump)
    _clock.run_on()


async def _until_idle():
    loop, sockets = asyncio.get_running_loop(), select.poll()
    sockets.register(loop._get_backend_id(), select.POLLIN)
    enough, quiet_turns = time.process_time() + _MOST_WORK, 0
    while time.process_time() < enough:
        calls = loop.calls + 1  # with our own
        await asyncio.sleep(0)
        # uvloop's own callbacks are not counted, but they show in a socket or a call within a turn.
        quiet_turns = 0 if loop.calls > calls or sockets.poll(0) else quiet_turns + 1
        if quiet_turns >= 3:
            if _other_threads_have_work():
                sockets.poll(1)
            elif not sockets.poll(0):
                return


def _other_threads_have_work():
    """Ask the kernel, which also knows of ZeroMQ's threads and of those that wait for a core."""
    with_work = 0
    for thread in os.listdir(_THREADS):
        with contextlib.suppress(OSError), open(f"{_THREADS}/{thread}/stat", "rb", 0) as stat:
            with_work += stat.read(64).rpartition(b") ")[2][:1] in (b"R", b"D")
    return with_work > 1


def _has_child_processes():
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
