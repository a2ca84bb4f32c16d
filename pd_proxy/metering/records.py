"""The files that get a line for each request: the usage log and the trace file."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from pd_proxy.config.settings import Settings
from pd_proxy.metering.trace_file import TraceFile
from pd_proxy.storage.line_file import LineFile
from pd_proxy.storage.paths import state_path
from pd_proxy.tenancy.counts import Counts
from proxy_core.api.prompt import Prompt
from proxy_core.exchange.exchange import Exchange
from registry import clock

_USAGE_LOG_VERSION = 1
_LONGEST_TEXT = 200


class Records(NamedTuple):
    """Each is None unless its flag is set."""

    usage_log: LineFile | None
    trace_file: TraceFile | None

    @property
    def are_kept(self) -> bool:
        return self != (None, None)

    def add(
        self,
        exchange: Exchange,
        tenant: str,
        model: str,
        deployment: str,
        status: int,
        counts: Counts,
    ) -> None:
        """The request has just ended."""
        labels = {"model": model[:_LONGEST_TEXT], "deployment": deployment}
        if self.usage_log is not None:
            self.usage_log.add(_usage_line(exchange, {"tenant": tenant} | labels, status, counts))
        tokens = counts.prompt_tokens.tokens, counts.completion_tokens.tokens
        if self.trace_file and exchange.route.generates and tokens[0]:
            seconds = clock.now() - exchange.timeline.started
            self.trace_file.add(Prompt(exchange.route, exchange.body), seconds, tokens, labels)


@contextmanager
def open_records(settings: Settings) -> Iterator[Records]:
    """Raises StartupError if a file cannot be opened, or at the end if it lacks some lines."""
    with ExitStack() as stack:

        def opened(path: Path, name: str) -> LineFile:
            # Any number of proxies can have port 0.
            ending = f".{name}.unwritten" if settings.port else f".{os.getpid()}.{name}.unwritten"
            spare = state_path(settings.state_dir, settings.host, settings.port, ending)
            return stack.enter_context(LineFile(path, f"--{name}", spare))

        usage_log = opened(settings.usage_log, "usage-log") if settings.usage_log else None
        traces = (
            TraceFile(opened(settings.trace_file, "trace-file")) if settings.trace_file else None
        )
        yield Records(usage_log, traces)


def _usage_line(
    exchange: Exchange, labels: dict[str, str], status: int, counts: Counts
) -> dict[str, object]:
    by_name = counts._asdict()
    return {
        "version": _USAGE_LOG_VERSION,
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "request_id": exchange.public_id[:_LONGEST_TEXT].decode(errors="replace"),
        **labels,
        **({"key": exchange.key.label} if exchange.key.label else {}),
        "route": exchange.route.path,
        "status": status,
        **{name: count.tokens for name, count in by_name.items()},
        "estimated": [name for name, count in by_name.items() if not count.is_exact],
    }
