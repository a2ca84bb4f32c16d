"""The counters behind one member's row in /status and /metrics. No I/O."""

from proxy_core.endpoints.activity import Activity

_DECAY = 0.97


class Timing:
    """How long one unit of work takes. A unit is a prompt prefilled, or a token streamed."""

    def __init__(self) -> None:
        self.seconds = self._recent_seconds = self._recent_units = 0.0
        self.units = 0

    def add(self, seconds: float, units: int) -> None:
        self.seconds += seconds
        self.units += units
        self._recent_seconds = _DECAY * self._recent_seconds + seconds
        self._recent_units = _DECAY * self._recent_units + units

    @property
    def recent_ms(self) -> float | None:
        if not self.units:
            return None
        # Streams that have stalled add time and no units.
        return round(1000 * self._recent_seconds / max(1, self._recent_units), 1)


class MemberStats:
    """What we have seen of one member.

    A member is an endpoint, or one rank of an engine with `dp=N`. A whole DP proxy is one member
    of a front door, so all its ranks share one of these.
    """

    def __init__(self, name: str, dp_rank: int | None) -> None:
        self.name = name
        self.dp_rank = dp_rank
        self.in_flight = self.requests = 0
        self.handoffs = 0  # prompts whose KV a decoder may still need from it
        self.timing = Timing()
        self.activity = Activity()

    def count_requests(self, change: int) -> None:
        self.in_flight += change
        if change > 0:
            self.requests += change

    def count_handoffs(self, change: int) -> None:
        self.handoffs += change
