"""A worker's lines for the log, the usage log and the trace file go to its supervisor."""

import asyncio
import logging
import math
import threading

from pd_proxy.storage.line_file import encode_line
from pd_proxy.workers.control import Control
from pd_proxy.workers.messages import LogLine, NewLines
from proxy_core.status import UsageLogStatus
from registry import clock

# Under steady load, one message takes the lines of so many seconds.
_SPACING = 0.025
# Workers see one event at about the same time, but each may be late by a probe's timeout.
_ONE_EVENT = 30.0
_MOST_REMEMBERED = 4096


class SentLines:
    """Stands in for a `LineFile`, which one process writes for the whole door."""

    def __init__(self, control: Control, name: str) -> None:
        self._control, self._name = control, name
        self._lines: list[bytes] = []
        self._sent_at = -math.inf
        self._status = UsageLogStatus()

    def add(self, fields: object) -> None:
        self._lines.append(encode_line(fields))
        if len(self._lines) == 1:
            delay = max(0, self._sent_at + _SPACING - clock.now())
            asyncio.get_running_loop().call_later(delay, self.send)

    def send(self) -> None:
        if self._lines:
            self._control.tell(NewLines(self._name, self._lines))
            self._lines, self._sent_at = [], clock.now()

    def status(self) -> UsageLogStatus:
        return self._status

    def note_status(self, status: UsageLogStatus) -> None:
        self._status = status


class LogDiversion(logging.Filter):
    """Takes the records that siblings may have too. Those of requests and of bugs are our own."""

    def __init__(self, control: Control) -> None:
        super().__init__()
        self._control = control
        self._least_level = logging.INFO

    def pass_on_from(self, level: int) -> None:
        """Records below this level are dropped."""
        self._least_level = level

    def filter(self, record: logging.LogRecord) -> bool:
        is_ours = hasattr(record, "fields") or record.exc_info or self._control.is_closed
        is_news = record.levelno in (logging.INFO, logging.WARNING)
        if is_ours or not is_news or record.thread != threading.main_thread().ident:
            return True
        if record.levelno >= self._least_level:
            self._control.tell(LogLine(record.levelno, record.getMessage()))
        return False


class Echoes:
    """Tells a worker's news from its echo of a sibling's. No I/O."""

    def __init__(self) -> None:
        # When each text was last news, and who has said it since. The oldest is first.
        self._said: dict[str, tuple[float, set[int]]] = {}

    def is_news(self, text: str, worker: int, now: float) -> bool:
        at, workers = self._said.get(text, (-math.inf, set()))
        if now < at + _ONE_EVENT and worker not in workers:
            workers.add(worker)
            return False
        self._said.pop(text, None)
        self._said[text] = now, {worker}
        if len(self._said) > _MOST_REMEMBERED:
            del self._said[next(iter(self._said))]
        return True
