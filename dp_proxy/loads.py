"""Who has sent each rank what, so that a front door can tell others' load from its own. No I/O."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.scheduling.load import Reservation
from registry.address import Address
from registry.messages import LoadReport

_LOAD_HEADER = re.compile(rb"(\w{1,32}) (\d{1,9})")


def read_header(value: bytes) -> tuple[str, int | None]:
    """Return a front door's name and its count of the prompt's tokens, if a front door sent it."""
    match = _LOAD_HEADER.fullmatch(value)
    return (match[1].decode(), int(match[2])) if match else ("", None)


class Loads:
    """Remembers which front door sent each open request, and reports the load for heartbeats."""

    def __init__(self, pool: Pool, on_change: Callable[[bool], None]) -> None:
        """`on_change` gets True for a change that even a lone front door could not work out."""
        self._on_change = on_change
        self._pool = pool
        self._senders: dict[Reservation[Rank], tuple[str, bool]] = {}

    def add(self, reservation: Reservation[Rank], sender: str) -> None:
        rank = reservation.rank
        is_surprise = not sender or rank.tokens >= rank.ceiling
        self._senders[reservation] = sender, is_surprise
        self._on_change(is_surprise)

    def remove(self, reservation: Reservation[Rank]) -> None:
        _, was_surprise = self._senders.pop(reservation)
        self._on_change(was_surprise)

    def report(self, totals_of: Callable[[Address], dict[str, int]]) -> dict[str, LoadReport]:
        """Return the load by each rank's name. `totals_of` gives a rank's step counts."""
        fields: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for endpoint in self._pool.endpoints.values():
            reason = endpoint.lifecycle.reason[:200]
            fields[endpoint.address.location] |= {"reason": reason, **totals_of(endpoint.address)}
            for rank in endpoint.ranks:
                if rank.ceiling < math.inf:
                    fields[rank.name]["ceiling"] = round(rank.ceiling)
                if rank.seats.reading.number:
                    fields[rank.name]["gauges"] = rank.seats.reading
                fields[rank.name]["cache_tokens"] = rank.cache_tokens
                if rank.kv_use is not None:
                    fields[rank.name]["kv_permille"] = round(1000 * rank.kv_use)
                if counts := endpoint.prompt_tokens.get(rank.name):
                    fields[rank.name]["prompt_tokens"] = tuple(counts)
        for reservation, (sender, _) in self._senders.items():
            by_sender = fields[reservation.rank.name].setdefault("by_sender", {})
            requests, tokens = by_sender.get(sender, (0, 0))
            by_sender[sender] = requests + 1, tokens + reservation.tokens
        loads = {name: LoadReport(**values) for name, values in fields.items()}
        return {name: load for name, load in loads.items() if load != LoadReport()}
