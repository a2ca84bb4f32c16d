"""The hosts that a proxy has lately refused, for its log and its status."""

import logging
import math
from dataclasses import dataclass

import msgspec

from registry import clock

log = logging.getLogger(__name__)

MOST_REFUSALS = 64
_KEPT_FOR = 600.0
# A host that keeps trying is logged once in this many seconds, and so are at most `_MOST_LINES`.
_LOG_INTERVAL = 60.0
_MOST_LINES = 20


class Refusal(msgspec.Struct):
    """A host that one port has refused. The field names are keys of `/status`."""

    host: str
    port: str  # its flag
    count: int = 0
    seconds_ago: float = 0  # since the latest time
    cure: str = ""


@dataclass(slots=True)
class _Entry:
    count: int = 0
    cure: str = ""
    refused_at: float = 0
    logged_at: float = -math.inf


class Refusals:
    """Keeps the latest few, so that a flood of strangers fills neither memory nor the log."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], _Entry] = {}  # the latest is last
        self._lines, self._lines_since = 0, -math.inf
        self._elsewhere: list[Refusal] = []

    def add(self, host: str, port: str, cure: str) -> None:
        now = clock.now()
        entry = self._entries[host, port] = self._entries.pop((host, port), _Entry())
        entry.count, entry.cure, entry.refused_at = entry.count + 1, cure, now
        if len(self._entries) > MOST_REFUSALS:
            del self._entries[next(iter(self._entries))]
        if now - self._lines_since >= _LOG_INTERVAL:
            self._lines, self._lines_since = 0, now
        if now - entry.logged_at >= _LOG_INTERVAL and self._lines < _MOST_LINES:
            entry.logged_at, self._lines = now, self._lines + 1
            log.warning("refused %s at our %s; %s", host, port, cure)

    def forget(self, host: str, port: str) -> None:
        """The host has been admitted since."""
        self._entries.pop((host, port), None)

    def note_elsewhere(self, refusals: list[Refusal]) -> None:
        """These are at the ports that a supervisor has for us."""
        self._elsewhere = refusals

    def status(self) -> list[Refusal]:
        now = clock.now()
        return self._elsewhere + [
            Refusal(host, port, entry.count, round(now - entry.refused_at, 1), entry.cure)
            for (host, port), entry in sorted(self._entries.items())
            if now - entry.refused_at < _KEPT_FOR
        ]
