"""The requests that one deployment is serving. No I/O."""

from collections.abc import Set

from proxy_core.exchange.exchange import Exchange, printable
from proxy_core.observe.timeline import Timeline
from proxy_core.status import OldestRequest
from registry import clock


class _Counted:
    __slots__ = ("_ids", "_timeline")

    def __init__(self, ids: dict[Timeline, bytes], timeline: Timeline) -> None:
        self._ids, self._timeline = ids, timeline

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        del self._ids[self._timeline]


class OpenRequests:
    """Knows each open request by its timeline, the oldest first."""

    def __init__(self) -> None:
        self._ids: dict[Timeline, bytes] = {}

    def __len__(self) -> int:
        return len(self._ids)

    def counting(self, exchange: Exchange) -> _Counted:
        """Count the request from now until the end of the `with` block."""
        self._ids[exchange.timeline] = exchange.public_id
        return _Counted(self._ids, exchange.timeline)

    def timelines(self) -> Set[Timeline]:
        return self._ids.keys()

    def oldest(self) -> OldestRequest | None:
        for timeline, public_id in self._ids.items():
            seconds = round(clock.now() - timeline.started, 1)
            return OldestRequest(printable(public_id), seconds, timeline.phase)
        return None
