"""Who has sent each rank what, so that a front door can tell others' load from its own. No I/O."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.pool import Pool, Reservation
from registry.messages import LoadReport

_LOAD_HEADER = re.compile(rb"(\w{1,32}) (\d{1,9})")


def read_header(value: bytes) -> tuple[str, int | None]:
    """A front door's name, and its count of the prompt's tokens. Other clients give neither."""
    match = _LOAD_HEADER.fullmatch(value)
    return (match[1].decode(), int(match[2])) if match else ("", None)


class Loads:
    def __init__(self, pool: Pool, on_change: Callable[[bool], None]) -> None:
        """`on_change` is told whether even a lone front door could not know of it."""
        self._on_change = on_change
        self._pool = pool
        self._senders: dict[Reservation, str] = {}

    @contextlib.contextmanager
    def counting(self, reservation: Reservation, sender: str) -> Iterator[None]:
        self._senders[reservation] = sender
        rank = reservation.charge.rank
        is_surprise = not sender or rank.tokens >= rank.ceiling
        self._on_change(is_surprise)
        try:
            yield
        finally:
            del self._senders[reservation]
            self._on_change(is_surprise)

    def report(self, tell_of: Callable[[Endpoint], dict[str, Any]]) -> dict[str, LoadReport]:
        """By the rank's name. `tell_of` gives an engine's counts of steps and idle requests."""
        loads = {}
        for endpoint in self._pool.endpoints.values():
            loads[endpoint.address.authority] = LoadReport(
                reason=endpoint.reason[:200], **tell_of(endpoint)
            )
            for rank in endpoint.books.ranks:
                if rank.ceiling < math.inf:
                    loads.setdefault(rank.place.name, LoadReport()).ceiling = round(rank.ceiling)
        for reservation, sender in self._senders.items():
            by_sender = loads.setdefault(reservation.member.name, LoadReport()).by_sender
            requests, tokens = by_sender.get(sender, (0, 0))
            by_sender[sender] = requests + 1, tokens + reservation.charge.tokens
        return {name: load for name, load in loads.items() if load != LoadReport()}
