"""The `dp-proxy` command."""

from collections.abc import Sequence

from dp_proxy.service import serve
from dp_proxy.settings import parse
from proxy_core.serving import process


def main(argv: Sequence[str] | None = None) -> int:
    settings = parse(argv)
    return process.run("dp-proxy", settings.log_level, serve(settings))
