"""Proxies, engines and ZeroMQ peers on free loopback ports, in the test's own event loop."""

import asyncio
import re
from collections import Counter
from contextlib import AsyncExitStack

import aiohttp
import msgpack
import zmq
import zmq.asyncio

import dp_proxy.service
import dp_proxy.settings
import pd_proxy.config.configuration
import pd_proxy.service
from engine_sim.config import Config
from engine_sim.engine import Engine
from engine_sim.scheduler import Collective
from lockstep_cli import cli, join
from lockstep_cli.local_cluster import free_port
from tests.support.mock_engine import MockEngine
from tests.support.replies import Answer
from tests.support.waiting import until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ROUTES = [COMPLETIONS, CHAT, RESPONSES, MESSAGES]
# The `timeout` for a request that takes seconds of CPU, which a busy machine can stretch tenfold.
PATIENT = aiohttp.ClientTimeout(60)
_FOR_OPERATORS = re.compile(
    r"/(status|metrics|reload|instances|pause|resume|is_paused|check|drain|ranks|reset_|\w+_profile)"
    r"|(/v1)?/\w+_lora_adapter"
)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


class Client:
    """An HTTP client for the proxy or engine on one loopback port."""

    tls = True

    def __init__(self, http, port):
        self.http = http
        self.port = port
        self.address = f"127.0.0.1:{port}"
        self.url = f"http://{self.address}"

    async def ask(self, method, path, **options):
        async with self.http.request(method, self.url + path, ssl=self.tls, **options) as response:
            return Answer(response.status, response.headers, await response.read())

    async def get(self, path):
        return await self.ask("GET", path)

    async def post(self, body=None, path=COMPLETIONS, headers=None, **options):
        content = {"data": body} if isinstance(body, bytes) else {"json": body or {"prompt": "hi"}}
        return await self.ask("POST", path, headers=headers, **content, **options)

    def posting(self, *arguments, **options):
        """Start `post` in the background, and return its task."""
        return asyncio.create_task(self.post(*arguments, **options))

    async def connect(self, body=b'{"prompt":"hi","stream":true}', version="1.1", after=b""):
        """Send a request over a plain TCP connection, and return its reader and writer."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        head = f"POST {COMPLETIONS} HTTP/{version}\r\nhost: x\r\ncontent-length: {len(body)}\r\n"
        writer.write(f"{head}\r\n".encode() + body + after)
        return reader, writer

    async def status(self):
        return (await self.get("/status")).json

    async def until_status(self, accept):
        """Poll /status until `accept` is true of it, and return that status."""

        async def accepted():
            status = await self.status()
            return accept(status) and status

        return await until(accepted)

    async def until_serving(self, serving=True):
        return await self.until_status(lambda status: status["serving"] == serving)

    async def until_decoders_use(self, transport):
        return await self.until_status(
            lambda status: (
                {(m["state"], m["transport"]) for m in status["members"] if m["role"] == "decode"}
                == {("up", transport)}
            )
        )

    async def until_members(self, states):
        """Wait until the members are exactly these: {address: state}."""
        return await self.until_status(
            lambda status: {m["address"]: m["state"] for m in status["members"]} == states
        )


class Running:
    """A service that a test can stop and start again."""

    task = None

    async def run(self, service, seconds=10):
        """Enter the async context manager `service` in a task, and wait until it has started."""
        started, self._stop = asyncio.Event(), asyncio.Event()

        async def live():
            async with service as self.drain:
                started.set()
                await self._stop.wait()

        self.task = asyncio.create_task(live())
        await until(lambda: started.is_set() or (self.task.done() and self.task.result()), seconds)

    async def stop(self):
        if task := self.task:
            self.task = None
            self._stop.set()
            await task


class Proxy(Client, Running):
    """A front door or a DP proxy that runs in this process, together with a client for it."""

    settings = None  # those with which it was last started

    def __init__(self, http, package, flags):
        super().__init__(http, free_port())
        self.register_port = free_port()
        self.register = f"127.0.0.1:{self.register_port}"
        self.package = package
        ports = ("--port", self.port, "--register-port", self.register_port)
        self.flags = [str(flag) for flag in (*ports, "--probe-interval", 0.05, *flags)]

    async def start(self, *more_flags):
        self.flags += map(str, more_flags)
        parse = (
            pd_proxy.config.configuration.parse
            if self.package is pd_proxy
            else dp_proxy.settings.parse
        )
        parsed = parse(self.flags)
        self.settings = parsed.process if self.package is pd_proxy else parsed
        await self.run(self.package.service.serve(parsed))

    async def ask(self, method, path, headers=None, **options):
        """Without `headers`, act as the operator, who has the key that the proxy has made."""
        if headers is None and self.settings and _FOR_OPERATORS.match(path):
            made = self.settings.state_dir / "admin-key"
            if not self.settings.admin_key and made.is_file():
                headers = bearer(made.read_text().strip())
        return await super().ask(method, path, headers=headers, **options)

    async def status(self):
        key = self.settings and self.settings.admin_key
        return (await self.ask("GET", "/status", headers=bearer(key) if key else None)).json


class Peer:
    """A ZeroMQ socket with which a test plays an engine or a proxy, in msgpack messages."""

    def __init__(self, socket):
        self.socket = socket

    async def send(self, message=None, **fields):
        await self.socket.send(msgpack.packb(fields) if message is None else message)

    async def receive(self):
        return msgpack.unpackb((await asyncio.wait_for(self.socket.recv_multipart(), 10))[-1])


def nothing_is_open(status):
    """Tell from a proxy's /status whether all its counts of open work are at zero."""
    if status["buffered_bytes"] or status.get("kv_leases"):
        return False
    in_flight = (books["in_flight"] for books in (status, *status["members"]))
    return (
        not any(in_flight)
        and not any(member["tokens"] or member.get("hand_offs") for member in status["members"])
        and not any(status.get("waiting", {}).values())
    )


class Rig:
    """Starts the parts that a test asks for, and stops them in reverse order at its end."""

    def __init__(self, directory):
        self.state_dir = directory / "lockstep"  # the default, as conftest.py sets XDG_STATE_HOME
        self._proxies = []
        self._sims = []

    async def __aenter__(self):
        self._stack = AsyncExitStack()
        connector = aiohttp.TCPConnector(limit=0)
        self.http = await self._stack.enter_async_context(
            aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(15))
        )
        self._zmq = zmq.asyncio.Context()
        self._stack.callback(self._zmq.destroy, linger=0)
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def pd(self, *flags, start=True):
        """Make a front door with these command-line flags."""
        return await self._add(Proxy(self.http, pd_proxy, flags), start)

    async def dp(self, *flags, pd=None, start=True):
        """Make a DP proxy with these flags. It registers with the front door `pd`, if given."""
        notify_port = free_port()
        usual = ("--notify-port", notify_port, "--state-dir", self.state_dir)
        front_door = ("--pd-proxy", pd.register if pd else f"127.0.0.1:{free_port()}")
        proxy = Proxy(self.http, dp_proxy, (*usual, *front_door, *flags))
        proxy.notify = f"127.0.0.1:{notify_port}"
        return await self._add(proxy, start)

    async def join(self, role, engine, *proxies, flags=()):
        """Run `lockstep join`, which registers a stock engine with these proxies."""
        line = ["join", "--role", role, "--engine", engine, "--probe-interval", "0.05", *flags]
        line += [f"--proxy={proxy.register}" for proxy in proxies]
        sidecar = Running()
        self._stack.push_async_callback(sidecar.stop)
        await sidecar.run(join.serve(join.read_settings(cli.make_parser().parse_args(line))))
        return sidecar

    async def mock(self, answer=None, port=None, **options):
        """Start a mock engine. It calls `answer`, if given, with each POST request."""
        engine = MockEngine(answer)
        await engine.start(port or free_port(), **options)
        self._stack.push_async_callback(engine.stop)
        return engine

    async def sim(self, role, collective=None, start=True, **config):
        """Make a simulated engine. Its `spec` is the value for --prefill, --decode or --rank."""
        config.setdefault("port", free_port())
        engine = Engine(Config(role, **config), collective or Collective(1, 0.001))
        engine.client = Client(self.http, engine.port)
        engine.spec = f"{engine.address},dp={engine.config.dp_size},kv={engine.kv_address}"
        self._stack.push_async_callback(engine.stop)
        self._sims.append(engine)
        if start:
            await engine.start()
        return engine

    async def rank(self, dp, collective, **config):
        """Simulate an original Ascend rank, which registers, announces steps and awaits peers."""
        return await self.sim(
            "decode", collective, dp_proxy=dp.register, notify=dp.notify, **config
        )

    async def node(self, size, *flags, pd=None, step_time=0.002, **config):
        """Start a DP proxy with `size` ranks that step together, and wait until it serves."""
        dp = await self.dp("--dp-size", size, *flags, pd=pd)
        dp.collective = Collective(size, step_time)
        dp.ranks = [await self.rank(dp, dp.collective, **config) for _ in range(size)]
        await dp.until_serving()
        return dp

    async def group(self, nodes, size, *flags, pd, name="g", step_time=0.002, **config):
        """Start `nodes` DP proxies of `size` ranks each. All the ranks share one collective."""
        collective = Collective(nodes * size, step_time)
        flags = ("--dp-size", size, "--group", name, "--group-nodes", nodes, *flags)
        proxies = [await self.dp(*flags, pd=pd) for _ in range(nodes)]
        for dp in proxies:
            dp.ranks = [await self.rank(dp, collective, **config) for _ in range(size)]
        for dp in proxies:
            await dp.until_serving()
        return proxies

    def peer(self, kind, connect=None, bind=None, identity=None, options=None):
        """Open a ZeroMQ socket of this kind, and connect or bind it."""
        socket = self._zmq.socket(kind)
        for option, value in (options or {}).items():
            socket.setsockopt(option, value)
        if identity:
            socket.setsockopt(zmq.IDENTITY, identity)
        if bind:
            socket.bind(f"tcp://{bind}")
        else:
            socket.connect(f"tcp://{connect}")
        self._stack.callback(socket.close, linger=0)
        return Peer(socket)

    async def books_at_zero(self):
        """Wait until no proxy counts any work as open.

        If the simulated engines still keep KV, or let some expire, the front doors must have
        counted it as stranded. That is not checked if a proxy is stopped, as its counts are gone.
        No leg may still wait in a room of SGLang's, and with a proxy no room may be used twice.
        """
        running = [proxy for proxy in self._proxies if proxy.task]
        statuses = [await proxy.until_status(nothing_is_open) for proxy in running]
        await until(lambda: not any(sim.rooms.waiting for sim in self._sims))
        assert not (self._proxies and self.rooms_used_twice()), self.rooms_used_twice()
        # Front doors that act as one all report the same sums.
        recoveries = {
            frozenset(door["id"] for door in status.get("doors", ())) or number: status["recovery"]
            for number, status in enumerate(statuses)
            if status["proxy"] == "pd"
        }.values()
        if recoveries and len(running) == len(self._proxies):
            stranded = sum(recovery["kv_stranded"] for recovery in recoveries)
            await until(lambda: self._kv_left_behind() <= stranded)

    def rooms_used_twice(self):
        """Return the rooms that have had two prefill legs or two decode legs, on any engines."""
        legs = Counter()
        for sim in self._sims:
            legs.update((sim.config.role, room) for room in sim.rooms.used.elements())
        return {room for (_, room), count in legs.items() if count > 1}

    def _kv_left_behind(self):
        stats = [sim.routes.snapshot() for sim in self._sims if hasattr(sim, "routes")]
        return sum(one["kv_held"] + one["kv_expired"] for one in stats)

    async def _add(self, proxy, start):
        self._proxies.append(proxy)
        self._stack.push_async_callback(proxy.stop)
        if start:
            await proxy.start()
        return proxy
