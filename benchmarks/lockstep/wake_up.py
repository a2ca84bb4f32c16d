"""The time from a step's announcement to its idle requests, measured from outside the DP proxy.

This process plays the empty ranks, and announces steps for all ranks. The busy rank is the relay
benchmark's minimal engine. The figures therefore include two trips over loopback and this
process's own wake-up. To show that overhead alone, a bare relay is measured in turn with the proxy.
"""

import asyncio
import random
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import NamedTuple, cast

import httptools
import msgpack
import zmq

from benchmarks.relay.client import Client, request_bytes
from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, free_port

HEAD = (
    "| The step is | Empty ranks | Tokens relayed per second | First idle request, ms | Last "
    "| Bare relay |\n|---|---|---|---|---|---|"
)
_STEP_TIME = 0.02
_ENDLESS = 10**7
_WARM_UP_STEPS = 20
_OK = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}"


class Case(NamedTuple):
    """The number of ranks to wake, and of streams that the proxy relays meanwhile."""

    empty_ranks: int
    streams: int  # with 0, the proxy has seen no request and cannot predict the step


class _EmptyRank(asyncio.Protocol):
    """One connection to an empty rank, which answers probes and reports each idle request."""

    def __init__(self, on_idle: Callable[[asyncio.Transport], None]) -> None:
        self._on_idle = on_idle
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        if self._parser.get_method() == b"POST":
            self._on_idle(self._transport)
        else:
            self._transport.write(_OK)


class _Ranks:
    """Plays a node's ranks, and times the idle requests that they receive."""

    def __init__(self, empty: int) -> None:
        self.busy, *self.empty = (free_port() for _ in range(empty + 1))
        self._arrivals: asyncio.Queue[tuple[float, asyncio.Transport]] = asyncio.Queue()

    async def listen(self, stack: AsyncExitStack) -> None:
        for port in self.empty:
            server = await asyncio.get_running_loop().create_server(
                lambda: _EmptyRank(self._on_idle), LOOPBACK, port
            )
            stack.callback(server.close)

    async def step(self, push: zmq.Socket[bytes]) -> list[float]:
        """Announce a step, and return the milliseconds until each idle request arrived."""
        started = time.perf_counter()
        _announce(push, self.busy)
        idles = [await asyncio.wait_for(self._arrivals.get(), 10) for _ in self.empty]
        for port in self.empty:
            _announce(push, port)
        for _, transport in idles:
            transport.write(_OK)
        await _delay()
        while not self._arrivals.empty():  # this happens once, when the proxy gets a step ahead
            self._arrivals.get_nowait()[1].write(_OK)
        return [1000 * (arrived - started) for arrived, _ in idles]

    async def step_of_bare_relay(self, push: zmq.Socket[bytes]) -> float:
        started = time.perf_counter()
        _announce(push, self.busy)
        arrived, _ = await asyncio.wait_for(self._arrivals.get(), 10)
        await _delay()
        return 1000 * (arrived - started)

    def _on_idle(self, transport: asyncio.Transport) -> None:
        self._arrivals.put_nowait((time.perf_counter(), transport))


async def measure(case: Case, steps: int) -> str:
    ranks, notify, bare = _Ranks(case.empty_ranks), free_port(), free_port()
    async with AsyncExitStack() as stack:
        await ranks.listen(stack)
        cluster = await stack.enter_async_context(LocalCluster())
        python = (sys.executable, "-m")
        cluster.start("engine", (*python, "benchmarks.relay.engine", _STEP_TIME, ranks.busy))
        cluster.start("relay", (*python, "benchmarks.lockstep.bare_relay", bare, ranks.empty[0]))
        named = [f"--rank={LOOPBACK}:{port}" for port in (ranks.busy, *ranks.empty)]
        node = cluster.dp_proxy(None, *named, "--notify-port", notify)
        await cluster.wait_until(node)
        clients = [await _start_stream(stack, node.port, ranks.busy) for _ in range(case.streams)]
        context = stack.enter_context(zmq.Context())
        to_proxy, to_bare = (stack.enter_context(context.socket(zmq.PUSH)) for _ in range(2))
        to_proxy.connect(f"tcp://{LOOPBACK}:{notify}")
        to_bare.connect(f"tcp://{LOOPBACK}:{bare}")
        for _ in range(_WARM_UP_STEPS):
            await ranks.step(to_proxy)
        tokens, began = sum(client.tokens for client in clients), time.perf_counter()
        samples = [
            (await ranks.step(to_proxy), await ranks.step_of_bare_relay(to_bare))
            for _ in range(steps)
        ]
        rate = (sum(client.tokens for client in clients) - tokens) / (time.perf_counter() - began)
    cells = [
        "of a request it dispatched" if case.streams else "unforeseen",
        case.empty_ranks,
        f"{rate:,.0f}",
        _percentiles([delays[0] for delays, _ in samples]),
        _percentiles([delays[-1] for delays, _ in samples]),
        _percentiles([floor for _, floor in samples]),
    ]
    return f"| {' | '.join(map(str, cells))} |"


async def _start_stream(stack: AsyncExitStack, port: int, rank: int) -> Client:
    client = await Client.connect(port)
    stack.callback(client.close)
    pin = b"\r\nx-lockstep-require-rank: %b:%d\r\n" % (LOOPBACK.encode(), rank)
    request = request_bytes(100, _ENDLESS).replace(b"\r\n", pin, 1)
    stack.callback(asyncio.create_task(client.stream(request, _ENDLESS)).cancel)
    await client.started.wait()
    return client


def _announce(push: zmq.Socket[bytes], port: int) -> None:
    push.send(msgpack.packb({"info": "notify_step", "http_address": f"{LOOPBACK}:{port}"}))


async def _delay() -> None:
    """Sleep for a random time, so that steps fall anywhere among the engine's bursts of tokens."""
    await asyncio.sleep(random.uniform(0.5, 1.5) * _STEP_TIME)


def _percentiles(values: list[float]) -> str:
    cuts = statistics.quantiles(values, n=100)
    return f"{cuts[49]:.2f} / {cuts[98]:.2f}"
