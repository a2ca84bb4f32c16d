"""The files that get a line for each request."""

from typing import NamedTuple

from pd_proxy.line_file import LineFile
from pd_proxy.trace_file import TraceFile


class Records(NamedTuple):
    """Each is None unless its flag is set."""

    usage_log: LineFile | None
    trace_file: TraceFile | None

    @property
    def are_kept(self) -> bool:
        return self != (None, None)
