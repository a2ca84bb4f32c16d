"""Which hosts a port admits without a key.

1. Every port admits this host, and the networks of --allow-network.
2. Each port also admits the hosts that its owner names, such as those of the engines in the
   settings. They are looked at afresh, so a reload or a change in DNS counts at once.
3. A host of rule 1 may register any address, as `lockstep join` does for an engine elsewhere. A
   host of rule 2 may register only an address on an admitted host.
"""

import asyncio
import ipaddress
import math
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

from registry import clock
from registry.names import Ip, Names, ip_of
from registry.refusals import Refusals

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

# A host may knock just before its name resolves, or before a front door has announced it.
GRACE = 1.0
_LOOK_INTERVAL = 0.1


class Trust(IntEnum):
    """How much is known of an address. This decides whether it is sent the engines' key."""

    NONE = 0
    ALLOWED = 1  # it is in an --allow-network
    OURS = 2  # it is on this host, or an operator has named it
    KEYED = 3  # it was registered with the cluster key


class Hosts:
    """What the guards of one process share."""

    def __init__(self, networks: Sequence[Network] = ()) -> None:
        self.names = Names()
        self.refusals = Refusals()
        self._networks = networks

    def trust_in(self, host: str) -> Trust:
        """Judge a host by rule 1. A name is only as good as the worst of its addresses."""
        return min(map(self.trust_in_ip, self.names.addresses_of(host)), default=Trust.NONE)

    def trust_in_ip(self, address: Ip) -> Trust:
        if self.names.is_this_host(address):
            return Trust.OURS
        return Trust.ALLOWED if any(address in one for one in self._networks) else Trust.NONE

    def close(self) -> None:
        self.names.close()


class Guard:
    """Admits hosts to one port, and reports those that it refuses."""

    def __init__(self, hosts: Hosts, port: str, takes_key: bool = False) -> None:
        """`port` is the port's flag. With `takes_key`, a cluster key replaces this guard."""
        self.hosts = hosts
        self.port = port
        self.takes_key = takes_key
        self._named: Callable[[], Iterable[str]] = tuple
        self._named_ips: set[Ip] = set()
        self._looked_at = -math.inf

    def follow(self, named: Callable[[], Iterable[str]]) -> None:
        """Admit the hosts that `named` returns, whenever it is called."""
        self._named = named
        self._look()

    def admits(self, host: str) -> bool:
        addresses = self.hosts.names.addresses_of(host)
        return bool(addresses) and all(map(self._admits_ip, addresses))

    def check(self, host: str) -> bool:
        """Like `admits`, but report a refusal."""
        shown = str(ip_of(host) or host)
        if self.admits(host):
            self.hosts.refusals.forget(shown, self.port)
            return True
        self.hosts.refusals.add(shown, self.port, self._cure_for(host))
        return False

    async def check_patiently(self, host: str) -> bool:
        """Like `check`, but first give the host a moment in which to become known."""
        for _ in range(round(GRACE / _LOOK_INTERVAL)):
            if self.admits(host):
                break
            await asyncio.sleep(_LOOK_INTERVAL)
        return self.check(host)

    def check_registration(self, sender: str, advertised: str) -> bool:
        """Apply rule 3. The sender is checked again, because a reload may have dropped it."""
        if not self.check(sender):
            return False
        return self.hosts.trust_in(sender) > Trust.NONE or self.check(advertised)

    def _cure_for(self, host: str) -> str:
        addresses = sorted(map(str, self.hosts.names.addresses_of(host))) or ["ITS_ADDRESS"]
        flags = " ".join(f"--allow-network {address}" for address in addresses[:4])
        key = ", or give both the same --cluster-key" if self.takes_key else ""
        return f"if that host is yours, start this proxy with {flags}{key}"

    def _admits_ip(self, address: Ip) -> bool:
        if self.hosts.trust_in_ip(address) > Trust.NONE:
            return True
        if clock.now() - self._looked_at >= _LOOK_INTERVAL:
            self._look()
        return address in self._named_ips

    def _look(self) -> None:
        self._looked_at = clock.now()
        self._named_ips = set().union(*map(self.hosts.names.addresses_of, set(self._named())))
