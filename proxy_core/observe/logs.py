"""Formats log lines as text or as JSON."""

import json
import logging
import re
from datetime import UTC, datetime

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class OneLineFormatter(logging.Formatter):
    """Escapes control characters, so that text from a client or an engine cannot forge a line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        if line.isprintable():
            return line
        return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], line)


class JsonFormatter(logging.Formatter):
    """Writes each record as one JSON object, with a key for each entry of `extra["fields"]`."""

    def __init__(self, program: str) -> None:
        super().__init__()
        self._program = program

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "program": self._program,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging(program: str, log_level: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    text = OneLineFormatter(f"%(asctime)s %(levelname)s {program}: %(message)s")
    handler.setFormatter(JsonFormatter(program) if log_format == "json" else text)
    logging.basicConfig(handlers=[handler])
    set_log_level(log_level)
    # Our formats show no thread, process or source line, so skip looking them up for each record.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None


def set_log_level(log_level: str) -> None:
    # At `debug`, the HTTP/2 library would log every header, keys included.
    logging.getLogger().setLevel("INFO" if log_level == "debug" else log_level.upper())
    for package in ("registry", "proxy_core", "pd_proxy", "dp_proxy", "lockstep_cli"):
        logging.getLogger(package).setLevel(log_level.upper())
