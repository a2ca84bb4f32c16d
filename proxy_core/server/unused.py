"""Choosing which connections without a request to close, when descriptors run low."""

import socket
import struct
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from proxy_core.exchange.standing import Standing, Standings, in_order_of_giving_way
from proxy_core.server.connection import ClientConnection

# A connection that was used more recently may have a request on its way.
_IDLE = 0.5
# Linux's `struct tcp_info`, as far as the milliseconds since data last came.
_LAST_DATA_RECEIVED = struct.Struct("52xI")


def to_close(
    clients: Collection[ClientConnection], count: int, standings: Standings, now: float
) -> Iterator[ClientConnection]:
    """Yield up to `count`, of the tenants that give way first, and of each the longest unused."""
    of_each, unused = Counter[Standing](), defaultdict[Standing, list[ClientConnection]](list)
    for client in sorted(clients, key=lambda client: client.active_at):
        of_each[standing := client.standing or standings.strangers] += 1
        if not client.requests:
            unused[standing].append(client)
    in_order = {one: [(client, 1) for client in unused[one]] for one in unused}
    too_fresh = 0
    for _, client in in_order_of_giving_way(in_order, of_each):
        # The foremost tenant keeps its connections while others are about to become idle.
        if count <= (too_fresh if client.standing and client.standing.is_foremost else 0):
            return
        if client.unwanted_since > now - _IDLE and not client.lingering:
            too_fresh += 1
        elif not client.is_sending():
            count -= 1
            yield client


def silence_in_backlog(sock: socket.socket) -> float:
    """Return for how long a connection that we have just accepted has sent nothing, if known."""
    try:
        sock.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        if sys.platform == "linux":
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED.size)
            return float(_LAST_DATA_RECEIVED.unpack(info)[0] / 1000)
    return 0
