"""Putting flags, variables and the config file together into the settings of each deployment.

A flag beats a variable, which beats the file's top level. A deployment inherits all of those except
the members and the weight, and its own keys beat them.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pd_proxy.config import config_file, old_flags
from pd_proxy.config.config_file import ConfigFile, Values
from pd_proxy.config.settings import (
    DEFAULT_CONNECTOR,
    DEFAULT_TELEMETRY_PORT,
    OPTIONS,
    PER_DEPLOYMENT,
    RELOADABLE,
    Settings,
    make_flags,
)
from pd_proxy.connectors import CONNECTORS
from pd_proxy.connectors.base import HandoffMode
from pd_proxy.scheduling.policies import DECODE_POLICIES
from pd_proxy.tenancy.keys import resolve_tenants
from proxy_core.config import shared
from proxy_core.config.flags import defaults_of
from proxy_core.config.options import flag_of, options_of
from proxy_core.config.values import mistakes_in
from proxy_core.observe.series import DEFAULT_DEPLOYMENT

_NO_FILE = ConfigFile({}, {}, {})
_NOT_INHERITED = {"prefill", "decode", "weight", *old_flags.MEMBERS}
_NEEDS_RESTART = [name for name in options_of(Settings) if name not in PER_DEPLOYMENT | RELOADABLE]


@dataclass(frozen=True)
class Configuration:
    """All that an operator has set."""

    process: Settings
    deployments: dict[str, Settings]  # in the order in which a request is offered to them
    is_file_empty: bool
    given: Values = field(repr=False)  # by flags and variables, which last as long as the process

    @property
    def takes_reports(self) -> bool:
        """Whether some deployment needs the --telemetry-port."""
        connectors = (CONNECTORS[one.connector] for one in self.deployments.values())
        return any(connector.mode is HandoffMode.GATED for connector in connectors)

    def read_again(self) -> "Configuration":
        """Raises ValueError with the reason."""
        new = _combine(self.given)
        # An editor or a shell's `>` empties the file for a moment.
        if new.is_file_empty and not self.is_file_empty:
            raise ValueError(f"{self.process.config}: the file is empty")
        if lost := _lost_guard(self.process, new.process):
            raise ValueError(
                f"{self.process.config}: the file no longer has {lost}; "
                "if that is what you want, restart the proxy"
            )
        return new

    def needs_restart_for(self, new: "Configuration") -> list[str]:
        """Return the keys whose new values a process that began with these cannot take."""
        before, after = self.process, new.process
        names = [one for one in _NEEDS_RESTART if getattr(before, one) != getattr(after, one)]
        # A reload can change the certificate, but cannot turn TLS on or off.
        if before.ssl_certfile and after.ssl_certfile:
            names = [name for name in names if name not in ("ssl_certfile", "ssl_keyfile")]
        return [config_file.key_of(name) for name in names]


def parse(argv: Sequence[str] | None) -> Configuration:
    flags = make_flags()
    try:
        return _combine(flags.explicit(flags.parser.parse_args(argv)))
    except ValueError as error:
        flags.parser.error(str(error))


def _lost_guard(before: Settings, after: Settings) -> str:
    """A file that is half written, or wrongly generated, must not take a guard away."""
    if before.tenants and not after.tenants:
        return "`tenants`"
    if before.clients_need_key and not after.clients_need_key:
        return "an `api-key`"
    if before.admin_key and not after.admin_key:
        return "an `admin-key`"
    if before.metrics_key and not (after.metrics_key or after.clients_need_key):
        return "a `metrics-key`"
    return ""


def _combine(given: Values) -> Configuration:
    if not (path := given.get("config")):
        return _resolve_all(given, _NO_FILE)
    in_file = {name: option for name, option in OPTIONS.items() if name != "config"}
    with mistakes_in(path):
        file = config_file.read(path, in_file, PER_DEPLOYMENT)
        # It may have been meant to hold the keys.
        if file is None and not given.get("api_key"):
            raise ValueError("the file is empty; if that is what you want, write `version: 1`")
        return _resolve_all(given, file or _NO_FILE)


def _resolve_all(given: Values, file: ConfigFile) -> Configuration:
    defaults = defaults_of(OPTIONS)
    top = defaults | file.top | given
    directory = top["config"].parent if top["config"] else Path()
    operators = {top[name]: flag_of(name) for name in ("admin_key", "metrics_key") if top[name]}
    top["tenants"] = resolve_tenants(file.tenants, directory, top["api_key"], operators)
    # The port implies a connector only where one connector serves everything.
    port = top["telemetry_port"]
    if file.deployments:
        top["telemetry_port"] = None
    process = _resolve(top)
    if port is not None:
        process = dataclasses.replace(process, telemetry_port=port)

    deployments = {} if DEFAULT_DEPLOYMENT in file.deployments else {DEFAULT_DEPLOYMENT: process}
    if not deployments and (process.prefill or process.decode):
        why = "the members at the top level already make a deployment of this name"
        raise ValueError(f"deployments.{DEFAULT_DEPLOYMENT}: {why}")
    inherited = top | {name: defaults[name] for name in _NOT_INHERITED}
    for name, own in file.deployments.items():
        with mistakes_in(f"deployments.{name}"):
            deployments[name] = _resolve(inherited | own)
    return Configuration(process, deployments, not any(file), given)


def _resolve(given: Values) -> Settings:
    """Fill in the derived defaults. Raises ValueError if the options contradict each other."""
    given = dict(given)
    shared.resolve_proxy(given)
    old_flags.translate(given)
    given["connector"] = given["connector"] or DEFAULT_CONNECTOR
    if given["telemetry_port"] is None:
        given["telemetry_port"] = DEFAULT_TELEMETRY_PORT
    # Where decoders do the prefill, it is their caches that matter.
    by_prefix = given["connector"] == "none" and given["prefill_policy"] == "prefix"
    given["decode_policy"] = given["decode_policy"] or ("prefix" if by_prefix else "round-robin")
    settings = Settings(**given)
    shared.reject_repeats("--prefill", settings.prefill)
    shared.reject_repeats("--decode", settings.decode)
    if conflict := _conflict(settings):
        raise ValueError(conflict)
    return settings


def _conflict(settings: Settings) -> str:
    name, connector = settings.connector, CONNECTORS[settings.connector]
    if settings.keyless_register_port is not None and not settings.cluster_key:
        return (
            "--keyless-register-port needs --cluster-key: without one, --register-port is keyless"
        )
    if settings.shared_state and not settings.cluster_key:
        return "--shared-state needs --cluster-key, which signs what the front doors share"
    if not connector.has_prefill_stage:
        return (
            "--prefill has no use with --connector none; use --decode" if settings.prefill else ""
        )
    if settings.decode_policy not in DECODE_POLICIES:
        return f"--decode-policy {settings.decode_policy} is only for --connector none"
    if settings.decoder_first and not connector.decoder_can_wait:
        return f"--decoder-first cannot work with {name}: its decoder needs a finished prefill"
    if settings.max_local_prefill and not connector.decoder_can_prefill:
        return f"--max-local-prefill is unsafe with {name}: its decoders cannot prefill"
    if connector.binds_decode_rank:
        for spec in (*settings.prefill, *settings.decode):
            if spec.dp_size > 1:
                return f"{name} cannot address the ranks behind the one port of {spec.address}"
    return ""
