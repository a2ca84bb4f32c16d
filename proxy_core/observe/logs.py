"""Formats log lines as text or as JSON."""

import functools
import json
import logging
import re
import time
from collections.abc import Callable
from typing import TextIO

import msgspec

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


Fields = dict[str, object]


class OneLineFormatter(logging.Formatter):
    """Escapes control characters, so that text from a client or an engine cannot forge a line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return _escaped(super().formatMessage(record))


class JsonFormatter(logging.Formatter):
    """Writes each record as one JSON object, with a key for each entry of `extra["fields"]`."""

    def __init__(self, program: str, worker: int | None = None) -> None:
        super().__init__()
        self._program, self._worker = program, worker

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        if hasattr(record, "worker"):
            fields = {"worker": record.worker} | fields
        if record.exc_info:
            fields = fields | {"traceback": self.formatException(record.exc_info)}
        return self.line(record.created, record.levelname.lower(), record.getMessage(), fields)

    def line(self, at: float, level: str, message: str, fields: Fields) -> str:
        head: Fields = {
            "time": utc_time(at),
            "level": level,
            "program": self._program,
            "message": message,
        }
        if self._worker is not None:
            head["worker"] = self._worker
        head |= fields
        # msgspec is much faster, but it would not escape the line breaks that are beyond ASCII.
        try:
            return msgspec.json.format(msgspec.json.encode(head), indent=0).decode("ascii")
        except UnicodeError:
            return json.dumps(head)


class _Handler(logging.StreamHandler[TextIO]):
    """Writes to standard error, and can write a line without a record."""

    def __init__(self, program: str, log_format: str, worker: int | None) -> None:
        super().__init__()
        self._program = _name(program, worker)
        layout = "%(asctime)s %(levelname)s %(speaker)s: %(message)s"
        text = OneLineFormatter(layout, defaults={"speaker": self._program})
        self.setFormatter(JsonFormatter(program, worker) if log_format == "json" else text)

    def write_info(self, message: str, fields: Callable[[], Fields]) -> None:
        now = time.time()
        if isinstance(self.formatter, JsonFormatter):
            line = self.formatter.line(now, "info", message, fields())
        else:
            when = f"{_local_time(int(now))},{int(now % 1 * 1000):03}"
            line = f"{when} INFO {self._program}: {_escaped(message)}"
        assert self.lock
        # Standard error is flushed at each line. If it is broken, the request must not fail.
        with self.lock:
            try:  # noqa: SIM105 (`suppress` costs as much as the write)
                self.stream.write(line + "\n")
            except OSError:
                pass


def log_request(log: logging.Logger, message: str, fields: Callable[[], Fields]) -> None:
    """Log at INFO. Where ours is the only handler, skip the record, which is most of the cost.

    A line of text does not call `fields`.
    """
    match logging.root.handlers:
        case [_Handler() as handler] if log.isEnabledFor(logging.INFO):
            handler.write_info(message, fields)
        case _:
            log.info("%s", message, extra={"fields": fields()})


def start_logging(program: str, log_level: str, log_format: str, worker: int | None = None) -> None:
    logging.basicConfig(handlers=[_Handler(program, log_format, worker)])
    set_log_level(log_level)


def said_by(program: str, worker: int) -> Fields:
    """Return the `extra` with which a supervisor logs a line of its worker's."""
    return {"speaker": _name(program, worker), "worker": worker}


def set_log_level(log_level: str) -> None:
    # At `debug`, the HTTP/2 library would log every header, keys included.
    logging.getLogger().setLevel("INFO" if log_level == "debug" else log_level.upper())
    for package in ("registry", "proxy_core", "pd_proxy", "dp_proxy", "lockstep_cli"):
        logging.getLogger(package).setLevel(log_level.upper())


def utc_time(at: float) -> str:
    """Return it in ISO 8601, to the millisecond. `datetime` takes several times as long."""
    return f"{_utc_second(int(at))}.{int(at % 1 * 1000):03}+00:00"


def _name(program: str, worker: int | None) -> str:
    return program if worker is None else f"{program}/{worker}"


def _escaped(line: str) -> str:
    if line.isprintable():
        return line
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], line)


@functools.lru_cache(1)
def _utc_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


@functools.lru_cache(1)
def _local_time(second: int) -> str:
    return time.strftime(logging.Formatter.default_time_format, time.localtime(second))
