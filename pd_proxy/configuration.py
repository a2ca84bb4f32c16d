"""Putting flags, variables and the config file together into the settings of each deployment.

A flag beats a variable, which beats the file's top level. A deployment inherits all of those except
the members, and its own keys beat them.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from pd_proxy import config_file, old_flags
from pd_proxy.config_file import ConfigFile, Values
from pd_proxy.connectors import CONNECTORS
from pd_proxy.connectors.base import HandoffMode
from pd_proxy.settings import OPTIONS, PER_DEPLOYMENT, RELOADABLE, Settings, make_flags, resolve
from proxy_core.config.flags import defaults_of
from proxy_core.config.options import options_of
from proxy_core.observe.series import DEFAULT_DEPLOYMENT

_MEMBERS = {"prefill", "decode", *old_flags.MEMBERS}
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
        if not self.process.config:
            raise ValueError("this proxy was started without --config")
        new = _combine(self.given)
        # An editor or a shell's `>` empties the file for a moment.
        if new.is_file_empty and not self.is_file_empty:
            raise ValueError(f"{self.process.config}: the file is empty")
        return new

    def needs_restart_for(self, new: "Configuration") -> list[str]:
        """Return the keys whose new values a process that began with these cannot take."""
        before, after = self.process, new.process
        names = (one for one in _NEEDS_RESTART if getattr(before, one) != getattr(after, one))
        return [config_file.key_of(name) for name in names]


def parse(argv: Sequence[str] | None) -> Configuration:
    flags = make_flags()
    try:
        return _combine(flags.explicit(flags.parser.parse_args(argv)))
    except ValueError as error:
        flags.parser.error(str(error))


def _combine(given: Values) -> Configuration:
    if not (path := given.get("config")):
        return _resolve_all(given, ConfigFile({}, {}))
    in_file = {name: option for name, option in OPTIONS.items() if name != "config"}
    try:
        return _resolve_all(given, config_file.read(path, in_file, PER_DEPLOYMENT))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _resolve_all(given: Values, file: ConfigFile) -> Configuration:
    defaults = defaults_of(OPTIONS)
    top = defaults | file.top | given
    # The port implies a connector only where one connector serves everything.
    port = top["telemetry_port"]
    if file.deployments:
        top["telemetry_port"] = None
    process = resolve(top)
    if port is not None:
        process = dataclasses.replace(process, telemetry_port=port)

    deployments = {} if DEFAULT_DEPLOYMENT in file.deployments else {DEFAULT_DEPLOYMENT: process}
    if not deployments and (process.prefill or process.decode):
        why = "the members at the top level already make a deployment of this name"
        raise ValueError(f"deployments.{DEFAULT_DEPLOYMENT}: {why}")
    inherited = top | {name: defaults[name] for name in _MEMBERS}
    for name, own in file.deployments.items():
        try:
            deployments[name] = resolve(inherited | own)
        except ValueError as error:
            raise ValueError(f"deployments.{name}: {error}") from None
    return Configuration(process, deployments, not (file.top or file.deployments), given)
