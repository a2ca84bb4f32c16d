"""The options that both proxies have, some of which `lockstep join` has too."""

# ruff: noqa: RUF009 (these calls return dataclass fields, not shared default values)

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from proxy_core.config import admin_key, keys, values
from proxy_core.config.options import Derived, Group, flag_of
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.exchange.admission import Admission
from proxy_core.exchange.client_keys import DEFAULT_TENANT
from proxy_core.server.operators import OperatorKeys
from proxy_core.server.web_pages import WebPages
from registry.access import ClusterKey
from registry.address import Address, parse_host
from registry.hosts import Network

FILES = Group("Keep settings and state in files")
LISTENING = Group("Choose where to listen")
SECURITY = Group("Secure the cluster")
LOGS = Group("See what is happening")
HEALTH = Group("Tune health checks")
LIMITS = Group("Limit sizes and waits")


@dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """The options of every process that probes engines: the proxies and `lockstep join`."""

    cluster_key: ClusterKey | None = SECURITY.option(
        keys.cluster_key,
        None,
        "PASSPHRASE",
        "shared secret that [authenticates and encrypts](security.md#the-cluster-key) the ZeroMQ "
        "traffic among the proxies and `lockstep join`",
        guards_access=True,
    )
    engine_api_key: str = SECURITY.option(
        keys.api_key,
        Derived("`$OPENAI_API_KEY`"),
        "KEY",
        "bearer key to send to [the engines that may have it](security.md#the-engine-key). If the "
        "key is empty, no header is sent",
        secret=True,
    )
    # A key that was only found in $OPENAI_API_KEY may be meant for another service.
    engine_key_is_given: bool = False
    probe_interval: float = HEALTH.option(
        values.positive_seconds, "2", "SECONDS", "time between two health probes of an engine"
    )
    probe_timeout: float = HEALTH.option(
        values.positive_seconds, "2", "SECONDS", "longest wait for an engine to answer a probe"
    )
    log_level: str = LOGS.option(
        values.one_of("debug", "info", "warning", "error"),
        "info",
        "LEVEL",
        "lowest severity that is logged: `debug`, `info`, `warning` or `error`",
    )
    log_format: str = LOGS.option(
        values.one_of("text", "json"),
        "text",
        "FORMAT",
        "format of the [log lines](operations.md#logs): `text` or `json`",
    )


@dataclass(frozen=True, kw_only=True)
class _ServerSettings:
    """The options of a process that serves HTTP requests."""

    host: str = LISTENING.option(
        parse_host,
        "127.0.0.1",
        "HOST",
        "local address on which every port is opened. Use 0.0.0.0 to serve other machines",
    )
    # Each proxy declares these three itself, because their defaults and meanings differ.
    port: int
    register_port: int
    advertise: Address | None

    state_dir: Path = FILES.option(
        values.local_path,
        Derived("`$XDG_STATE_HOME/lockstep`, or else `~/.local/state/lockstep`"),
        "DIR",
        "directory for [what must outlast a restart](operations.md#the-state-directory), such as "
        "drains and registered ranks",
    )
    ssl_certfile: str | None = SECURITY.option(
        str,
        None,
        "FILE",
        "PEM certificate with which to serve HTTPS, including HTTP/2. SIGHUP or `POST /reload` "
        "reads it again",
        guards_access=True,
    )
    ssl_keyfile: str | None = SECURITY.option(
        str, None, "FILE", "private key of the certificate, if the key is in a separate file"
    )
    max_body_size: int = LIMITS.option(
        values.byte_size, "128MiB", "SIZE", "largest request body that a client may send"
    )
    max_buffered_size: int = LIMITS.option(
        values.byte_size,
        "2GiB",
        "SIZE",
        "largest total size of the bodies of all open requests. A value below `--max-body-size` "
        "is raised to that size",
    )
    max_reply_size: int = LIMITS.option(
        values.byte_size,
        "256MiB",
        "SIZE",
        "largest stream event, or non-streamed reply, that an engine may send",
    )
    request_timeout: float = LIMITS.option(
        values.positive_seconds, "60", "SECONDS", "longest wait for a client to send its body"
    )
    drain_timeout: float = LIMITS.option(
        values.seconds,
        "300",
        "SECONDS",
        "longest wait for open requests to finish [after SIGTERM or SIGINT](failures.md#drain)",
    )
    api_key: list[str] = SECURITY.repeatable(
        keys.labelled_key,
        None,
        "KEY",
        "[key that clients must send](security.md#the-api-key) with their requests. If there are "
        "several, any of them will do. `KEY label=NAME` gives one a "
        "[label](security.md#key-labels)",
        secret=True,
        guards_access=True,
    )
    admin_key: str | None = SECURITY.option(
        keys.client_key,
        None,
        "KEY",
        "[key for the admin routes](security.md#the-admin-key). Without it, a proxy that has an "
        "API key or a metrics key makes one in its `--state-dir`, and any other proxy answers "
        "those routes only on its own host",
        secret=True,
        guards_access=True,
    )
    metrics_key: str | None = SECURITY.option(
        keys.client_key,
        None,
        "KEY",
        "[key that reads `/metrics` and `/status`](security.md#the-metrics-key), and can do "
        "nothing else",
        secret=True,
        guards_access=True,
    )
    otlp_endpoint: str | None = LOGS.option(
        values.traces_url,
        None,
        "URL",
        "OTLP/HTTP collector to which the proxy sends [OpenTelemetry spans](operations.md#traces)",
    )
    allow_network: list[Network] = SECURITY.repeatable(
        values.network,
        None,
        "CIDR",
        "[network or IP address](security.md#networks) whose hosts may register and report without "
        "the cluster key, besides this host and the hosts that the settings name",
        guards_access=True,
    )


@dataclass(frozen=True, kw_only=True)
class ProxySettings(CommonSettings, _ServerSettings):
    """The options that `pd-proxy` and `dp-proxy` both have.

    A dataclass takes the fields of its last base first, so `--help` lists the server's first.
    """

    @property
    def clients_need_key(self) -> bool:
        return bool(self.api_key)

    def admission(self) -> Admission:
        return Admission(*self.admission_limits())

    def tenants_by_key(self) -> dict[str, str]:
        return dict.fromkeys(self.api_key, DEFAULT_TENANT)

    def admission_limits(self) -> tuple[int, int, float, dict[str, str] | None]:
        # However small the total, one body of the largest size must fit.
        total = max(self.max_buffered_size, self.max_body_size)
        tenants = self.tenants_by_key() if self.clients_need_key else None
        return self.max_body_size, total, self.request_timeout, tenants

    def operator_keys(self) -> OperatorKeys:
        """If operators need a key and none was given, this reads or makes its file."""
        guard_status = self.clients_need_key or bool(self.metrics_key)
        admin, file = self.admin_key or "", None
        if guard_status and not admin:
            file = self.state_dir.absolute() / admin_key.FILE_NAME
            admin = admin_key.read_or_make(file, {*self.tenants_by_key(), self.metrics_key or ""})
        secrets = [admin.encode()] if admin else []
        # Proxies on different hosts make different admin keys, but they share the cluster key.
        if self.cluster_key and not self.admin_key:
            secrets.insert(0, self.cluster_key.client_secret)
        return OperatorKeys(
            admin=admin,
            admin_file=file,
            metrics=self.metrics_key or "",
            guard_status=guard_status,
            pass_secrets=tuple(secrets),
        )

    def web_pages(self, behind_front_door: bool) -> WebPages:
        return WebPages(self.host, self.advertise, behind_front_door)


def resolve_proxy(given: dict[str, Any]) -> None:
    """Check the options of both proxies, and fill in their defaults. Raises ValueError."""
    resolve_keys(given)
    with values.mistakes_in("--api-key"):
        secrets = {*given["api_key"], given["admin_key"], given["metrics_key"]}
        keys.check_labels(given["api_key"], secrets)
    for name in ("admin_key", "metrics_key"):
        if given[name] in given["api_key"]:
            raise ValueError(f"{flag_of(name)} is the same as --api-key, which every client has")
    if given["metrics_key"] and given["metrics_key"] == given["admin_key"]:
        raise ValueError("--metrics-key is the same as --admin-key, so it could do more than read")
    state_home = values.local_path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    given["state_dir"] = given["state_dir"] or state_home / "lockstep"


def resolve_keys(given: dict[str, Any]) -> None:
    """Fill in the default engine key. Raises ValueError with the reason."""
    given["engine_key_is_given"] = given["engine_api_key"] is not None
    if not given["engine_key_is_given"]:
        with values.mistakes_in("$OPENAI_API_KEY"):
            given["engine_api_key"] = keys.api_key(os.environ.get("OPENAI_API_KEY", ""))


def reject_repeats(flag: str, specs: Sequence[EndpointSpec]) -> None:
    """Raise ValueError if the flag names an address twice."""
    addresses = [spec.address for spec in specs]
    for address in addresses:
        if addresses.count(address) > 1:
            raise ValueError(f"argument {flag}: {address} is named twice")
