"""Which hosts each port of a DP proxy admits without a key."""

import itertools
from collections.abc import Callable, Iterable

from registry.address import Address
from registry.hosts import Guard, Hosts, Network


class Guards:
    """The guards of a DP proxy's ports. Those that carry hand-offs admit only front doors."""

    def __init__(self, networks: list[Network]) -> None:
        self.hosts = hosts = Hosts(networks)
        self.register = Guard(hosts, "--register-port")
        self.notify = Guard(hosts, "--notify-port")
        self.group = Guard(hosts, "--group-port", takes_key=True)
        self.link = Guard(hosts, "--link-port", takes_key=True)
        self.steering = Guard(hosts, "--port")
        self._peers: dict[Address, tuple[Address, ...]] = {}  # by front door

    def follow(self, ranks: list[Address], front_doors: Callable[[], Iterable[str]]) -> None:
        def of_the_cluster() -> Iterable[str]:
            addresses = itertools.chain(ranks, *self._peers.values())
            return [*front_doors(), *(address.host for address in addresses)]

        for guard in (self.register, self.notify, self.group):
            guard.follow(of_the_cluster)
        for guard in (self.link, self.steering):
            guard.follow(front_doors)

    def introduce(self, front_door: Address, peers: tuple[Address, ...]) -> None:
        self._peers[front_door] = peers
        if not peers:
            del self._peers[front_door]
