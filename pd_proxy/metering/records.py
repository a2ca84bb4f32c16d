"""The files that get a line for each request: the usage log and the trace file."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from pd_proxy.config.settings import Settings
from pd_proxy.metering.trace_file import TraceFile, new_salt
from pd_proxy.storage.line_file import LineFile, Lines
from pd_proxy.storage.paths import state_path
from pd_proxy.tenancy.counts import Counts
from proxy_core.api.prompt import Prompt
from proxy_core.exchange.exchange import Exchange
from proxy_core.observe.logs import utc_time
from registry import clock

USAGE_LOG, TRACE_FILE = "usage-log", "trace-file"
_USAGE_LOG_VERSION = 1
_LONGEST_TEXT = 200


class Records(NamedTuple):
    """Each is None unless its flag is set."""

    usage_log: Lines | None
    trace_file: TraceFile | None

    @property
    def are_kept(self) -> bool:
        return self.usage_log is not None or self.trace_file is not None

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
        model, (prompt, cached, completion) = model[:_LONGEST_TEXT], counts
        if self.usage_log is not None:
            estimated = [name for at, name in enumerate(Counts._fields) if not counts[at].is_exact]
            line = {
                "version": _USAGE_LOG_VERSION,
                "time": utc_time(time.time()),
                "request_id": exchange.public_id[:_LONGEST_TEXT].decode(errors="replace"),
                "tenant": tenant,
                "model": model,
                "deployment": deployment,
                "route": exchange.route.path,
                "status": status,
                "prompt_tokens": prompt.tokens,
                "cached_tokens": cached.tokens,
                "completion_tokens": completion.tokens,
                "estimated": estimated,
            }
            if exchange.key.label:
                line["key"] = exchange.key.label
            self.usage_log.add(line)
        if self.trace_file and exchange.route.generates and prompt.tokens:
            seconds = clock.now() - exchange.timeline.started
            tokens = prompt.tokens, completion.tokens
            labels = {"model": model, "deployment": deployment}
            self.trace_file.add(Prompt(exchange.route, exchange.body), seconds, tokens, labels)


@contextmanager
def open_line_files(settings: Settings) -> Iterator[dict[str, LineFile]]:
    """Raises StartupError if a file cannot be opened, or at the end if it lacks some lines."""
    with ExitStack() as stack:
        files = {}
        for name, path in ((USAGE_LOG, settings.usage_log), (TRACE_FILE, settings.trace_file)):
            # Any number of proxies can have port 0.
            ending = f".{name}.unwritten" if settings.port else f".{os.getpid()}.{name}.unwritten"
            if path:
                spare = state_path(settings.state_dir, settings.host, settings.port, ending)
                files[name] = stack.enter_context(LineFile(path, f"--{name}", spare))
        yield files


@contextmanager
def open_records(settings: Settings) -> Iterator[Records]:
    with open_line_files(settings) as files:
        traces = files.get(TRACE_FILE)
        yield Records(files.get(USAGE_LOG), TraceFile(traces, new_salt()) if traces else None)
