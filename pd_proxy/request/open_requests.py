"""The requests that one deployment is serving. No I/O."""

from collections.abc import Iterator, Set

from pd_proxy.request.context import Phase, RequestContext
from proxy_core.exchange.exchange import printable
from proxy_core.observe.timeline import Timeline
from proxy_core.status import OldestRequest


class OpenRequests:
    """Knows each open request by its timeline, which does not keep its prompt in memory."""

    def __init__(self) -> None:
        self._requests: dict[Timeline, RequestContext] = {}  # the oldest first

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[RequestContext]:
        return iter(self._requests.values())

    def add(self, request: RequestContext) -> None:
        self._requests[request.timeline] = request

    def remove(self, request: RequestContext) -> None:
        del self._requests[request.timeline]

    def timelines(self) -> Set[Timeline]:
        return self._requests.keys()

    def oldest(self, now: float) -> OldestRequest | None:
        for timeline, request in self._requests.items():
            phase = Phase.DECODE if request.phase is Phase.RELAY else request.phase
            request_id = printable(request.exchange.public_id)
            return OldestRequest(request_id, round(now - timeline.started, 1), phase.value)
        return None
