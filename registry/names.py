"""The IP addresses of this host and of host names, as far as they are known without waiting."""

import asyncio
import contextlib
import functools
import ipaddress
import math
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from registry import clock

Ip = ipaddress.IPv4Address | ipaddress.IPv6Address

_FRESH_FOR = 2.0
_MOST_NAMES = 16384
_MOST_WAITERS = 64


@functools.lru_cache(maxsize=_MOST_NAMES)
def ip_of(host: str) -> Ip | None:
    """Return None for a host name. A dual-stack socket's IPv4 peer comes out as IPv4."""
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


@dataclass(slots=True)
class _Name:
    addresses: frozenset[Ip] = frozenset()
    answered_at: float = -math.inf
    look_up: asyncio.Task[None] | None = None
    waiters: list[Callable[[], None]] = field(default_factory=list)


class Names:
    """Answers from its last look-up, and starts another in the background if that is old."""

    def __init__(self) -> None:
        self._names: dict[str, _Name] = {}
        self._own: frozenset[Ip | None] = frozenset()
        self._own_read_at = -math.inf

    def is_this_host(self, address: Ip) -> bool:
        if address.is_loopback or address.is_unspecified:
            return True
        if (now := clock.now()) - self._own_read_at > _FRESH_FOR:
            self._own_read_at = now
            # This fails while we are out of descriptors, and then the last list still serves.
            with contextlib.suppress(OSError):
                interfaces = psutil.net_if_addrs().values()
                families = (socket.AF_INET, socket.AF_INET6)
                own = (one for entries in interfaces for one in entries if one.family in families)
                self._own = frozenset(ip_of(one.address) for one in own)
        return address in self._own

    def addresses_of(self, host: str) -> frozenset[Ip]:
        address = ip_of(host)
        return self._entry(host).addresses if address is None else frozenset([address])

    def when_known(self, host: str, callback: Callable[[], None]) -> None:
        """Call back once the host's first look-up has ended, which is usually at once."""
        if ip_of(host) is not None or (name := self._entry(host)).answered_at > -math.inf:
            callback()
        else:
            name.waiters = [*name.waiters, callback][-_MOST_WAITERS:]

    def close(self) -> None:
        for name in self._names.values():
            if name.look_up:
                name.look_up.cancel()

    def _entry(self, host: str) -> _Name:
        if (name := self._names.get(host)) is None:
            if len(self._names) >= _MOST_NAMES:
                oldest = self._names.pop(next(iter(self._names)))
                if oldest.look_up:
                    oldest.look_up.cancel()
            name = self._names[host] = _Name()
        if not name.look_up and clock.now() - name.answered_at > _FRESH_FOR:
            name.look_up = asyncio.create_task(_look_up(host, name))
        return name


async def _look_up(host: str, name: _Name) -> None:
    loop = asyncio.get_running_loop()
    try:
        found = await loop.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        name.addresses = frozenset(filter(None, (ip_of(str(entry[4][0])) for entry in found)))
    except (OSError, UnicodeError) as error:
        # A name that has gone loses its addresses, but an outage of DNS must lock no one out.
        if getattr(error, "errno", None) == socket.EAI_NONAME:
            name.addresses = frozenset()
    name.answered_at, name.look_up = clock.now(), None
    waiters, name.waiters = name.waiters, []
    for callback in waiters:
        callback()
