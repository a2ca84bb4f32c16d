"""The `dp-proxy` command."""

import sys
from collections.abc import Sequence

from dp_proxy.service import serve
from dp_proxy.settings import parse
from proxy_core.server import process

# By default a busy main loop keeps the GIL from the step-sync thread for 5 ms at a time.
_GIL_SWITCH_INTERVAL = 0.0002


def main(argv: Sequence[str] | None = None) -> int:
    settings = parse(argv)
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL)
    return process.run("dp-proxy", settings.log_level, settings.log_format, serve(settings))
