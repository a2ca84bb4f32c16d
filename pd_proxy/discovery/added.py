"""The members that an operator has added on /instances/add. This is agreed state. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple

from proxy_core.endpoints.spec import EndpointSpec
from registry.address import Address


class Named(NamedTuple):
    """One member, as an operator has given it."""

    role: str
    spec: EndpointSpec


class AddedMembers:
    """The settings do not name these, so a reload leaves them."""

    def __init__(self) -> None:
        self._members: dict[Address, Named] = {}

    def __iter__(self) -> Iterator[Named]:
        return iter(self._members.values())

    def add(self, member: Named) -> None:
        self._members[member.spec.address] = member

    def discard(self, address: Address) -> None:
        self._members.pop(address, None)
