"""The `pd-proxy` command."""

from collections.abc import Sequence

from pd_proxy.config.configuration import parse
from pd_proxy.service import serve
from pd_proxy.workers.supervisor import supervise
from proxy_core.server import process


def main(argv: Sequence[str] | None = None) -> int:
    configuration = parse(argv)
    settings = configuration.process
    service = supervise(configuration) if settings.workers > 1 else serve(configuration)
    return process.run("pd-proxy", settings.log_level, settings.log_format, service)
