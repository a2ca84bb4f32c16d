"""The ZeroMQ messages that original Ascend engines send. docs/wire.md describes them."""

import asyncio

import msgpack
import zmq

from engine_sim.config import Config

_REGISTRATION_COPIES = 10
_HEARTBEAT_INTERVAL = 3.0


class Announcements:
    """Sends one engine's registration, heartbeats and step announcements to the proxies."""

    def __init__(self, http_address: str, config: Config) -> None:
        self._http_address = http_address
        self._config = config
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._steps: zmq.Socket[bytes] | None = None
        self._sockets: list[zmq.Socket[bytes]] = []  # or garbage collection would close them

    def register_once(self, dp_proxy: str) -> None:
        socket = self._connect(zmq.DEALER, dp_proxy)
        for _ in range(_REGISTRATION_COPIES):
            self._send(socket, type="DP")

    def connect_steps(self, notify: str) -> None:
        self._steps = self._connect(zmq.PUSH, notify)

    def announce_step(self, number: int) -> None:
        # Real ranks announce side by side, but ours share a thread. So those that are ready enter
        # the step first, or the last of them would wait for all the others' sends.
        asyncio.get_running_loop().call_soon(self._send_step, number)

    async def heartbeat(self, pd_proxy: str, kind: str, kv_address: str) -> None:
        socket = self._connect(zmq.DEALER, pd_proxy, identity=kv_address)
        while True:
            self._send(socket, type=kind, zmq_address=kv_address)
            await asyncio.sleep(_HEARTBEAT_INTERVAL)

    def close(self) -> None:
        self._context.destroy()

    def _send_step(self, number: int) -> None:
        if self._steps and not self._steps.closed:
            numbering = {"step": number} if self._config.numbers_steps else {}
            for _ in range(self._config.notifies_per_step):
                self._send(self._steps, info="notify_step", **numbering)

    def _connect(self, kind: int, address: str, identity: str = "") -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.setsockopt(zmq.SNDHWM, 0)
        if identity:
            socket.setsockopt_string(zmq.IDENTITY, identity)
        socket.connect(f"tcp://{address}")
        self._sockets.append(socket)
        return socket

    def _send(self, socket: zmq.Socket[bytes], **fields: object) -> None:
        socket.send(msgpack.packb({**fields, "http_address": self._http_address}))
