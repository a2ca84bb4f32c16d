"""Counting a request's tokens for its log line, where no tenant is metered. No I/O."""

from typing import Self

from pd_proxy.filters.usage_tap import UsageTap
from pd_proxy.metering.tally import tally
from pd_proxy.request.context import RequestContext


class Counting:
    """Use it in a `with` block. It asks the engines for nothing, so some counts are estimates."""

    def __init__(self, request: RequestContext) -> None:
        self._request, self._tap = request, UsageTap()
        # An embedding is too large to parse only for this.
        if request.route.generates:
            request.admit(request.claim, False, self._tap)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        request = self._request
        counts = tally(request, self._tap.usage, not error)
        request.timeline.note_counts(counts)
