"""Emptying a listening socket's backlog. Closing the socket would reset the connections in it."""

import asyncio
import contextlib
import ctypes
import select
import socket
import struct
import sys

_LAST_HANDSHAKES = 0.05
_POLL = 0.02
_SO_ATTACH_FILTER = 26
_SYN = 0x02
# A classic BPF program, which Linux runs on each TCP header that comes to the socket.
_DROP_SYN = (
    (0x30, 0, 0, 13),  # load the byte that has the flags
    (0x45, 0, 1, _SYN),  # skip the next line unless this flag is set
    (0x06, 0, 0, 0),  # drop the packet
    (0x06, 0, 0, 0xFFFFFFFF),  # keep it
)


async def until_last_connection(listener: socket.socket) -> None:
    """Return once the listener can be closed. The caller goes on accepting meanwhile."""
    _ignore_new_connections(listener)
    await asyncio.sleep(_LAST_HANDSHAKES)
    while has_backlog(listener):
        await asyncio.sleep(_POLL)


def _ignore_new_connections(listener: socket.socket) -> None:
    """Their clients try again after a second, and are then refused."""
    if sys.platform == "linux":
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in _DROP_SYN))
        where = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
        with contextlib.suppress(OSError):  # a sandbox may have no socket filters
            listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, where)


def has_backlog(listener: socket.socket) -> bool:
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    return bool(poller.poll(0))
