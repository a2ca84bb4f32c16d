"""A loopback TCP relay that can go silent, so that it passes on neither bytes nor a close.

Bytes that are sent during the silence wait, and arrive if the connection is mended. The kernel
still accepts connections and answers TCP keep-alive probes. To lose those packets too, use the
relay in tests/chaos/network.py.
"""

import asyncio
import contextlib

from lockstep_cli.local_cluster import LOOPBACK, free_port

TO_SERVER, TO_CLIENT = ("to server",), ("to client",)
BOTH_WAYS = TO_SERVER + TO_CLIENT


class Connection:
    """One relayed connection, each direction of which can be silenced."""

    def __init__(self, silent_ways):
        self.from_client = bytearray()  # everything that has been passed on to the server
        self._passes = {way: asyncio.Event() for way in BOTH_WAYS}
        self._passes_close = True
        self.mend()
        self.silence(silent_ways)

    def silence(self, ways=BOTH_WAYS):
        for way in ways:
            self._passes[way].clear()

    def ignore_close(self):
        """From now on neither end hears that the other has closed."""
        self._passes_close = False

    def mend(self):
        for passes in self._passes.values():
            passes.set()

    async def carry(self, client_reader, client_writer, port):
        await self._passes[TO_SERVER[0]].wait()
        reader, writer = await asyncio.open_connection(LOOPBACK, port)
        try:
            await asyncio.gather(
                self._pump(client_reader, writer, TO_SERVER),
                self._pump(reader, client_writer, TO_CLIENT),
            )
        finally:
            writer.transport.abort()

    async def _pump(self, reader, writer, way):
        passes = self._passes[way[0]]
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                await passes.wait()
                if writer.is_closing():
                    return
                if way == TO_SERVER:
                    self.from_client += data
                writer.write(data)
                await writer.drain()
        await passes.wait()
        if self._passes_close:
            writer.close()


class Relay:
    """`async with Relay(port) as relay` passes `relay.address` on to that port of 127.0.0.1.

    A DP proxy's link and group ports are dialled at the host that it advertises. To relay those,
    give it `--advertise 127.0.0.2:PORT`, and relay each port with `host="127.0.0.2"`. A relay on
    another host listens on the same port number as its target.
    """

    def __init__(self, to_port, host=LOOPBACK):
        self.port = free_port() if host == LOOPBACK else to_port
        self.address = f"{host}:{self.port}"
        self.connections = []  # open and closed ones, oldest first
        self._host = host
        self._to_port = to_port
        self._silent_ways = ()
        self._tasks = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, self._host, self.port)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def cut(self):
        """Close every connection, so that both ends know at once."""
        for task in self._tasks:
            task.cancel()

    def silence(self, ways=BOTH_WAYS, new_too=True):
        for connection in self.connections:
            connection.silence(ways)
        self._silent_ways = ways if new_too else ()

    def mend(self, old_too=True):
        """End the silence. Without `old_too`, connections that are silent now stay so for ever."""
        self._silent_ways = ()
        for connection in self.connections if old_too else ():
            connection.mend()

    def _accept(self, reader, writer):
        self.connections.append(connection := Connection(self._silent_ways))
        task = asyncio.create_task(self._carry(connection, reader, writer))
        task.add_done_callback(lambda _: writer.transport.abort())
        self._tasks.append(task)

    async def _carry(self, connection, reader, writer):
        with contextlib.suppress(OSError):  # nothing listens on the target's port
            await connection.carry(reader, writer, self._to_port)


def shorten_timers(monkeypatch):
    """Make every ZeroMQ connection of this process give up, and dial again, within a second."""
    for name, value in {
        "registry.sockets._PING_INTERVAL": 0.3,
        "registry.sockets._PING_TIMEOUT": 0.7,
        "registry.announcer._PING_TIMEOUTS": (0.3, 0.3),
        "registry.dialler._DIAL_TIMEOUT": 0.5,
        "registry.dialler._LONGEST_DELAY": 0.2,
    }.items():
        monkeypatch.setattr(name, value)
