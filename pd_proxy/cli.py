"""The `pd-proxy` command."""

from collections.abc import Sequence

from pd_proxy.config.configuration import parse
from pd_proxy.service import serve
from proxy_core.server import process


def main(argv: Sequence[str] | None = None) -> int:
    configuration = parse(argv)
    settings = configuration.process
    return process.run("pd-proxy", settings.log_level, settings.log_format, serve(configuration))
