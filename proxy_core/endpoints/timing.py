"""How long a member takes for one unit of its work: a prompt, or a streamed token."""

_DECAY = 0.97


class Timing:
    __slots__ = ("_recent_seconds", "_recent_units", "seconds", "units")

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
