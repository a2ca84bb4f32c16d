"""A front door's listening sockets, which one process binds whatever the number of workers."""

import contextlib
import logging
import socket
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from pd_proxy.config.configuration import Configuration
from pd_proxy.config.settings import Settings
from proxy_core.server.http_server import listen
from proxy_core.server.process import binding, warn_if_unguarded
from registry import sockets
from registry.access import ZapAuthenticator
from registry.address import Address
from registry.hosts import Guard, Hosts
from registry.listener import Deliver, Listener
from registry.messages import Role

log = logging.getLogger(__name__)

_ROLES = (Role.PREFILL, Role.DECODE)


@dataclass(frozen=True)
class Ports:
    bound: Address
    http: socket.socket
    telemetry: socket.socket | None
    listeners: list[Listener]
    hosts: Hosts

    def announce(self, configuration: Configuration) -> None:
        settings = configuration.process
        log.info(
            "serving on %s with %s; members register at port %s",
            self.bound.url,
            _summary(configuration),
            ", and without the key at ".join(str(one.port) for one in self.listeners),
        )
        warn_if_unguarded(
            settings.host, {} if settings.clients_need_key else {"--port": "--api-key"}
        )
        if self.telemetry:
            log.info("LMCache reports at port %d", self.telemetry.getsockname()[1])

    @contextlib.contextmanager
    def registering(
        self, deliver: Deliver, named_hosts: Callable[[], Iterable[str]]
    ) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for listener in self.listeners:
                listener.guard.follow(named_hosts)
                stack.callback(listener.start(deliver).close)
            yield


@contextlib.contextmanager
def open_ports(configuration: Configuration, context: sockets.Context) -> Iterator[Ports]:
    """Raises StartupError."""
    settings = configuration.process
    host = settings.host
    with contextlib.ExitStack() as stack:
        authenticator = ZapAuthenticator(context, settings.cluster_key)
        stack.callback(authenticator.close)
        hosts = Hosts(settings.allow_network)
        stack.callback(hosts.close)
        with binding("--port", host, settings.port):
            http = stack.enter_context(listen(host, settings.port))
        listeners = _listeners(settings, context, authenticator, hosts)
        telemetry = None
        if configuration.takes_reports:
            with binding("--telemetry-port", host, settings.telemetry_port):
                telemetry = stack.enter_context(listen(host, settings.telemetry_port))
        bound = Address(host, http.getsockname()[1], tls=bool(settings.ssl_certfile))
        yield Ports(bound, http, telemetry, listeners, hosts)


def _summary(configuration: Configuration) -> str:
    if len(deployments := configuration.deployments) == 1:
        return f"connector {next(iter(deployments.values())).connector}"
    each = (f"{name} ({one.connector})" for name, one in deployments.items())
    return f"deployments {', '.join(each)}"


def _listeners(
    settings: Settings, context: sockets.Context, authenticator: ZapAuthenticator, hosts: Hosts
) -> list[Listener]:
    ports = {Guard(hosts, "--register-port", takes_key=True): settings.register_port}
    if settings.keyless_register_port is not None:
        ports[Guard(hosts, "--keyless-register-port")] = settings.keyless_register_port
    listeners = []
    for guard, port in ports.items():
        with binding(guard.port, settings.host, port):
            listeners.append(Listener(context, authenticator, guard, settings.host, port, _ROLES))
    return listeners
