"""A cluster of real processes on loopback, none of which outlives its owner."""

import asyncio
import ctypes
import os
import random
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import aiohttp
import msgspec

from proxy_core.config import admin_key
from proxy_core.errors import StartupError
from proxy_core.status import MemberStatus, Status

S = TypeVar("S", bound=Status)

LOOPBACK = "127.0.0.1"
# These are below the ephemeral ports, so an outgoing connection cannot take a port that we picked.
PORT_RANGE = (11000, 30000)
_STOP_SECONDS = 10.0
_PR_SET_PDEATHSIG = 1
_handed_out: set[int] = set()


def free_port(preferred: int = 0) -> int:
    """`preferred` if that port is free, or else a random one. No port is returned twice."""
    port = preferred or random.randrange(*PORT_RANGE)
    while port in _handed_out or not _can_bind(port):
        port = random.randrange(*PORT_RANGE)
    _handed_out.add(port)
    return port


@dataclass(frozen=True)
class Service:
    """One process of a local cluster, with its log file and its ports."""

    name: str
    process: subprocess.Popen[bytes]
    log: Path
    port: int
    register_port: int = 0
    tls: ssl.SSLContext | None = None  # with which to call it, if it serves HTTPS

    @property
    def address(self) -> str:
        return f"{LOOPBACK}:{self.port}"

    @property
    def url(self) -> str:
        return f"https://{self.address}" if self.tls else f"http://{self.address}"


class LocalCluster:
    """A context manager that starts proxies and simulated engines, and stops them all on exit."""

    async def __aenter__(self) -> Self:
        self._directory = tempfile.TemporaryDirectory(prefix="lockstep-")
        self.directory = Path(self._directory.name)
        self.state_dir = self.directory / "lockstep"
        self.services: list[Service] = []
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.http.close()  # a front door may wait for its idle connections
        for service in self.services:
            service.process.terminate()
        for service in self.services:
            try:
                service.process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                service.process.kill()
                service.process.wait()
        self._directory.cleanup()

    def start(
        self,
        name: str,
        command: Sequence[object],
        port: int = 0,
        register_port: int = 0,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> Service:
        log = self.directory / f"{len(self.services)}-{name}.log"
        # The settings and the state of the user's own proxies must not reach these.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("LOCKSTEP_")}
        inherited["XDG_STATE_HOME"] = str(self.directory)
        with log.open("wb") as output:
            process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=cwd,
                env={**inherited, **(env or {})},
                start_new_session=True,
                preexec_fn=_end_with_parent if sys.platform == "linux" else None,
            )
        self.services.append(Service(name, process, log, port, register_port))
        return self.services[-1]

    def pd_proxy(self, *flags: object, port: int = 0, source: Path | None = None) -> Service:
        """`source` is a checkout from which to run the proxy, in place of the installed one."""
        return self._proxy("pd_proxy", free_port(port), flags, source)

    def dp_proxy(
        self, pd_proxy: Service | None, *flags: object, source: Path | None = None
    ) -> Service:
        front_door = f"{LOOPBACK}:{pd_proxy.register_port if pd_proxy else free_port()}"
        usual = ("--pd-proxy", front_door, "--notify-port", 0)
        return self._proxy("dp_proxy", free_port(), (*usual, *flags), source)

    def simulated_prefillers(self, pd_proxy: Service, count: int, *flags: object) -> None:
        front_door = f"{LOOPBACK}:{pd_proxy.register_port}"
        self._sim("--prefillers", count, "--ranks", 0, "--pd-proxy", front_door, *flags)

    def simulated_node(self, pd_proxy: Service | None, ranks: int, *flags: object) -> Service:
        """Start a DP proxy with `flags`, and its simulated ranks. Returns the DP proxy."""
        return self.simulated_group(pd_proxy, 1, ranks, *flags)[0]

    def simulated_group(
        self,
        pd_proxy: Service | None,
        nodes: int,
        ranks_each: int,
        *flags: object,
        sim_flags: Sequence[object] = (),
    ) -> list[Service]:
        """Start one DP group that spans `nodes` DP proxies, each with `flags`. Returns those."""
        if nodes > 1:
            flags = ("--group", f"group-{len(self.services)}", "--group-nodes", nodes, *flags)
        notify_ports = [free_port() for _ in range(nodes)]
        proxies = [
            self.dp_proxy(pd_proxy, "--dp-size", ranks_each, "--notify-port", port, *flags)
            for port in notify_ports
        ]
        self._sim(
            *("--prefillers", 0, "--ranks", nodes * ranks_each),
            *("--dp-proxy", ",".join(f"{LOOPBACK}:{node.register_port}" for node in proxies)),
            *("--notify", ",".join(f"{LOOPBACK}:{port}" for port in notify_ports)),
            *sim_flags,
        )
        return proxies

    def admin_key(self) -> str:
        """Return the key that the proxies have made, or "" if they have made none."""
        path = self.state_dir / admin_key.FILE_NAME
        return admin_key.read(path) if path.exists() else ""

    async def get(self, service: Service, path: str) -> Any:
        async with self._get(service, path) as response:
            return await response.json()

    async def status(self, proxy: Service, kind: type[S]) -> S:
        return msgspec.convert(await self.get(proxy, "/status"), kind)

    async def wait_for_members(
        self, proxy: Service, accept: Callable[[list[MemberStatus]], bool]
    ) -> None:
        """Poll /status until `accept` returns true for its members."""
        await self.wait_until(
            proxy, "/status", lambda status: accept(msgspec.convert(status, Status).members)
        )

    async def wait_until(
        self,
        service: Service,
        path: str = "/health",
        accept: Callable[[Any], bool] | None = None,
        seconds: float = 60,
    ) -> None:
        """Poll `path` until it answers 200, with JSON for which `accept` returns true."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.check_running()
            try:
                async with asyncio.timeout(5), self._get(service, path) as response:
                    if response.ok and (accept is None or accept(await response.json())):
                        return
            except (aiohttp.ClientError, TimeoutError):
                pass
            await asyncio.sleep(0.05)
        raise StartupError(f"{service.name} was not ready in {seconds:g} s:\n{_tail(service)}")

    def check_running(self) -> None:
        for service in self.services:
            if (status := service.process.poll()) is not None:
                raise StartupError(f"{service.name} exited with {status}:\n{_tail(service)}")

    def _get(
        self, service: Service, path: str
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        key = self.admin_key()
        headers = {"Authorization": f"Bearer {key}"} if key else None
        return self.http.get(service.url + path, headers=headers, ssl=service.tls or True)

    def _proxy(
        self, module: str, port: int, flags: Sequence[object], source: Path | None
    ) -> Service:
        register_port = free_port()
        ports = ("--port", port, "--register-port", register_port)
        command = (sys.executable, "-m", module, *ports, *flags)
        return self.start(module.replace("_", "-"), command, port, register_port, cwd=source)

    def _sim(self, *flags: object) -> None:
        free_ports = ("--prefill-port", 0, "--rank-port", 0)
        self.start("simulator", (sys.executable, "-m", "lockstep_cli", "sim", *free_ports, *flags))


def _can_bind(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True


def _end_with_parent() -> None:
    # A shell's background job ignores SIGINT. Without this, the child would inherit that.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Linux then sends the child SIGTERM when its parent dies, even if the parent got SIGKILL.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _tail(service: Service) -> str:
    return "\n".join(service.log.read_text(errors="replace").splitlines()[-20:])
