"""The options that both proxies have, some of which `lockstep join` has too."""

# ruff: noqa: RUF009 (these calls return dataclass fields, not shared default values)

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from proxy_core.config import values
from proxy_core.config.options import Derived, Group
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.exchange.admission import DEFAULT_TENANT, Admission
from registry.access import ClusterKey, Network
from registry.address import Address, parse_host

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
        ClusterKey.derive,
        None,
        "PASSPHRASE",
        "shared secret that [authenticates and encrypts](security.md#the-cluster-key) the ZeroMQ "
        "traffic among the proxies and `lockstep join`",
        guards_access=True,
    )
    engine_api_key: str = SECURITY.option(
        values.api_key,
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
        "PEM certificate with which to serve HTTPS, including HTTP/2",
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
        values.client_key,
        None,
        "KEY",
        "[key that clients must send](security.md#the-api-key) with their requests. If there are "
        "several, any of them will do",
        secret=True,
        guards_access=True,
    )
    admin_key: str | None = SECURITY.option(
        values.client_key,
        None,
        "KEY",
        "[key for the admin routes](security.md#the-admin-key). Without a key, those routes "
        "answer only on loopback",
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

    def admission(self) -> Admission:
        return Admission(*self.admission_limits())

    def tenants_by_key(self) -> dict[str, str]:
        return dict.fromkeys(self.api_key, DEFAULT_TENANT)

    def admission_limits(self) -> tuple[int, int, float, dict[str, str]]:
        # However small the total, one body of the largest size must fit.
        total = max(self.max_buffered_size, self.max_body_size)
        return self.max_body_size, total, self.request_timeout, self.tenants_by_key()


def default_state_dir() -> Path:
    return values.local_path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "lockstep"


def resolve_proxy(given: dict[str, Any]) -> None:
    """Check the options of both proxies, and fill in their defaults. Raises ValueError."""
    resolve_keys(given)
    given["state_dir"] = given["state_dir"] or default_state_dir()


def resolve_keys(given: dict[str, Any]) -> None:
    """Check the keys, and fill in the default engine key. Raises ValueError with the reason."""
    if given.get("admin_key") and given["admin_key"] in given["api_key"]:
        raise ValueError("--admin-key is the same as --api-key, which every client has")
    given["engine_key_is_given"] = given["engine_api_key"] is not None
    if not given["engine_key_is_given"]:
        try:
            given["engine_api_key"] = values.api_key(os.environ.get("OPENAI_API_KEY", ""))
        except ValueError as error:
            raise ValueError(f"$OPENAI_API_KEY: {error}") from None


def reject_repeats(flag: str, specs: Sequence[EndpointSpec]) -> None:
    """Raise ValueError if the flag names an address twice."""
    addresses = [spec.address for spec in specs]
    for address in addresses:
        if addresses.count(address) > 1:
            raise ValueError(f"argument {flag}: {address} is named twice")
