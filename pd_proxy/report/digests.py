"""Lets front doors compare their settings without showing them. No I/O."""

import hmac
from collections.abc import Iterator

from pd_proxy.config.config_file import key_of
from pd_proxy.config.configuration import Configuration
from pd_proxy.config.settings import PER_DEPLOYMENT, RELOADABLE, Settings
from pd_proxy.tenancy.settings import TenantSettings
from proxy_core.config.options import options_of
from proxy_core.observe.series import DEFAULT_DEPLOYMENT

# These describe a door's own machine. Doors whose last two differ never hear each other.
_MAY_DIFFER = {
    *("host", "port", "advertise", "register_port", "keyless_register_port", "telemetry_port"),
    *("config", "state_dir", "usage_log", "trace_file", "ssl_certfile", "ssl_keyfile", "key_files"),
    *("workers", "max_buffered_size", "log_level", "log_format", "otlp_endpoint"),
    *("shared_state", "cluster_key"),
}
_OF_THE_DOOR = sorted(options_of(Settings).keys() - PER_DEPLOYMENT - _MAY_DIFFER)
_OF_A_DEPLOYMENT = sorted(options_of(Settings).keys() & PER_DEPLOYMENT)
_OF_A_TENANT = sorted(options_of(TenantSettings).keys() - _MAY_DIFFER)
_MOST_NAMED, _MOST_COMPARED = 20, 64


class SettingDigests:
    """A keyed digest of each setting that is in effect, by its name in the config file."""

    def __init__(self, current: Configuration, at_start: Settings, secret: bytes) -> None:
        self.configuration = current
        self.by_name = {
            name: _digest(secret, name, value) for name, value in _settings(current, at_start)
        }
        self.of_all = _digest(secret, "", list(self.by_name.items()))
        # By another door's digest of all, so that it sends its thousands of digests only once.
        self.differences: dict[bytes, list[str]] = {self.of_all: []}

    def compare(self, of_all: bytes, by_name: dict[str, bytes]) -> None:
        """A deployment or a tenant that only one door has is named once, and not for each key."""
        names = {name for name, _ in self.by_name.items() ^ by_name.items()}
        absent = self.by_name.keys() ^ by_name.keys()
        if len(self.differences) > _MOST_COMPARED:
            self.differences = {self.of_all: []}
        named = sorted(name for name in names if name.rpartition(".")[0] not in absent)
        self.differences[of_all] = named[:_MOST_NAMED]


def _settings(current: Configuration, at_start: Settings) -> Iterator[tuple[str, object]]:
    for name in _OF_THE_DOOR:
        yield key_of(name), getattr(current.process if name in RELOADABLE else at_start, name)
    # A request is offered to them in this order.
    yield "deployments", tuple(current.deployments)
    for deployment, settings in current.deployments.items():
        prefix = ""
        if deployment != DEFAULT_DEPLOYMENT:
            yield f"deployments.{deployment}", None
            prefix = f"deployments.{deployment}."
        yield from ((prefix + key_of(name), getattr(settings, name)) for name in _OF_A_DEPLOYMENT)
    for tenant, its in current.process.tenants.items():
        yield f"tenants.{tenant}", None
        for name in _OF_A_TENANT:
            yield f"tenants.{tenant}.{key_of(name)}", getattr(its, name)


def _digest(secret: bytes, name: str, value: object) -> bytes:
    """The name is included, so that the store cannot tell which settings have the same value."""
    words = sorted(map(repr, value)) if isinstance(value, list) else value
    return hmac.digest(secret, ascii((name, words)).encode(), "sha256")[:8]
