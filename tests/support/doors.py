"""A real store for several front doors, and a network of workers that needs no I/O."""

import asyncio
import contextlib
import random
import shutil
import signal
import socket
import subprocess
from collections import deque

import pytest
import valkey
from msgspec import msgpack

from lockstep_cli.local_cluster import free_port
from pd_proxy.doors.doors import TICK
from pd_proxy.doors.messages import End, Snapshot, Worker
from pd_proxy.doors.view import View
from tests.support.waiting import until

SERVER = shutil.which("valkey-server") or shutil.which("redis-server")
CLUSTER_KEY = "the doors' cluster key"


@contextlib.contextmanager
def frozen_process(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class StoreServer:
    """Valkey or Redis on a loopback port. Use the fixture `store`."""

    def __init__(self, *options):
        self.port, self._options = free_port(), options
        self.url = f"valkey://127.0.0.1:{self.port}"
        self.flags = "--shared-state", self.url, "--cluster-key", CLUSTER_KEY
        self.client = valkey.Valkey(port=self.port, host="127.0.0.1", socket_timeout=5)
        self._process = None

    async def start(self):
        line = [SERVER, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._process = subprocess.Popen([*line, *self._options], stdout=subprocess.DEVNULL)
        await until(self._answers)

    def stop(self):
        self._process.kill()
        self._process.wait()
        self.client.close()

    def empty(self):
        self.client.flushall()

    def frozen(self):
        return frozen_process(self._process)

    def contents(self):
        """Return every key, with all the bytes that it holds."""
        client = self.client
        return {
            key: b"".join(client.hvals(key)) if client.type(key) == b"hash" else client.get(key)
            for key in client.scan_iter()
        }

    def _answers(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))


class Wire:
    """One door's way to the store, which a test can cut. Give that door `flags`."""

    def __init__(self, store):
        self.port, self.delay, self._store_port = free_port(), 0, store.port
        self.flags = "--shared-state", f"valkey://127.0.0.1:{self.port}", *store.flags[2:]
        self._passing, self._tasks = asyncio.Event(), set()
        self._passing.set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def cut(self):
        """Nothing passes, and nothing is closed."""
        self._passing.clear()

    def mend(self):
        self._passing.set()

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._store_port)
            with contextlib.closing(far_writer):
                await asyncio.gather(self._pass(reader, far_writer), self._pass(far_reader, writer))

    async def _pass(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                await asyncio.sleep(self.delay)
                await self._passing.wait()
                if not writer.is_closing():
                    writer.write(data)


@contextlib.asynccontextmanager
async def running_store(*options):
    if not SERVER:
        pytest.skip("neither valkey-server nor redis-server is installed")
    server = StoreServer(*options)
    try:
        await server.start()
        yield server
    finally:
        server.stop()


async def start_doors(rig, *flags_of_each):
    """Start one front door in this process for each list of flags, all at once."""
    return await asyncio.gather(*(rig.pd(*flags) for flags in flags_of_each))


class Node:
    """One worker of a `Network`. Its `state` is whatever the test's `set_up` has returned."""

    def __init__(self, worker):
        self.view = View(worker)
        self.state = None
        self.is_frozen = self.is_connected = False
        self.inbox = deque()  # of what has been published, with when it arrives
        self.outbox = deque()
        self.number = 0


class Network:
    """Workers and a store, with the faults that a real one has. Time passes only in `run`.

    A snapshot may be delayed, lost on its way to the store, or published again much later. A worker
    misses one only while it is cut off, and then starts again from those that are kept.
    """

    def __init__(self, set_up, seed=0, delay=0.002, loss=0.0, repeats=0.0):
        """`set_up` is called with each new worker's `View`, and adds its parts."""
        self.now, self.nodes, self.random = 1000.0, [], random.Random(seed)
        self.delay, self.loss, self.repeats = delay, loss, repeats
        self.kept = {}
        self._set_up, self._published, self._started = set_up, deque(maxlen=1000), 0

    def start(self, door=None):
        self._started += 1
        worker = Worker(f"{self._started:08x}{'0' * 8}", door or f"door-{self._started}")
        self.nodes.append(node := Node(worker))
        node.state = self._set_up(node.view)
        self.reconnect(node)
        return node

    def kill(self, node):
        self.nodes.remove(node)

    def stop(self, node):
        self._say(node, End.LEFT)
        while node.outbox:
            self._publish(*node.outbox.popleft()[1:])
        self.kill(node)

    def cut_off(self, node):
        node.is_connected = False
        node.inbox.clear()
        node.view.contact.note_disconnected("it is cut off")

    def reconnect(self, node):
        node.inbox.clear()
        node.is_connected = True
        for number, snapshot, at in list(self.kept.values()):
            node.view.hear_kept(number, snapshot, self.now - at, self.now)
        node.view.note_connected()

    def empty_store(self):
        self.kept.clear()

    def run(self, seconds, each_step=lambda: None, step=TICK):
        """In each step, every worker hears what has arrived, and says what has changed."""
        end = self.now + seconds
        while self.now < end:
            self.now += step
            for node in self.random.sample(self.nodes, len(self.nodes)):
                while node.outbox and node.outbox[0][0] <= self.now:
                    self._publish(*node.outbox.popleft()[1:])
                if not node.is_frozen:
                    self._hear(node)
                    self._say(node)
            if self._published and self.random.random() < self.repeats:
                self._deliver(*self.random.choice(self._published))
            each_step()

    def _say(self, node, end=None):
        if snapshot := node.view.say(node.number + 1, self.now, end=end):
            node.number += 1
            if node.is_connected and (end or self.random.random() >= self.loss):
                copy = msgpack.decode(msgpack.encode(snapshot), type=Snapshot)
                node.outbox.append((self._arrival(), node.number, copy))

    def _publish(self, number, snapshot):
        self.kept[snapshot.worker.id] = number, snapshot, self.now
        self._published.append((number, snapshot))
        self._deliver(number, snapshot)

    def _deliver(self, number, snapshot):
        for node in self.nodes:
            if node.is_connected:
                node.inbox.append((self._arrival(), number, snapshot))

    def _hear(self, node):
        while node.inbox and node.inbox[0][0] <= self.now:
            _, number, snapshot = node.inbox.popleft()
            if snapshot.worker != node.view.me:
                node.view.hear(number, snapshot, self.now)
                continue
            for worker_id in node.view.hear_own(number, self.now):
                self.kept.pop(worker_id, None)

    def _arrival(self):
        return self.now + self.random.uniform(0, self.delay)
