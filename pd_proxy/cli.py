"""The `pd-proxy` command."""

from collections.abc import Sequence

from pd_proxy.service import serve
from pd_proxy.settings import parse
from proxy_core.server import process


def main(argv: Sequence[str] | None = None) -> int:
    settings = parse(argv)
    return process.run("pd-proxy", settings.log_level, settings.log_format, serve(settings))
