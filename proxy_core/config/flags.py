"""Command lines: one-line errors, an environment variable for every flag, and the shared flags."""

import argparse
import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any, NoReturn, TypeVar

from proxy_core.config.values import (
    api_key,
    byte_size,
    client_key,
    network,
    one_of,
    port_number,
    positive_seconds,
    reachable_address,
    seconds,
    traces_url,
    yes_or_no,
)
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.exchange.admission import Admission
from registry.access import ClusterKey, Network
from registry.address import Address, parse_host

T = TypeVar("T")

# For these an empty variable is an error, where for any other it is the default.
_GUARDS = ("api_key", "admin_key", "cluster_key", "allow_network", "ssl_certfile")
# A comma separates addresses, except before an address's own options, as in `host:80,dp=4`.
_LIST_SEPARATOR = re.compile(r"\s+|,(?!\w+=)")


@dataclasses.dataclass(frozen=True)
class ProxySettings:
    host: str
    port: int
    register_port: int
    advertise: Address | None
    engine_api_key: str = dataclasses.field(repr=False)
    ssl_certfile: str | None
    ssl_keyfile: str | None
    max_body_size: int
    max_buffered_size: int
    max_reply_size: int
    request_timeout: float
    drain_timeout: float
    api_key: str | None = dataclasses.field(repr=False)
    admin_key: str | None = dataclasses.field(repr=False)
    otlp_endpoint: str | None
    allow_network: list[Network]
    cluster_key: ClusterKey | None
    probe_interval: float
    probe_timeout: float
    log_level: str
    log_format: str

    def admission(self) -> Admission:
        # However small the total, one body of the largest size must fit.
        total = max(self.max_buffered_size, self.max_body_size)
        return Admission(self.max_body_size, total, self.request_timeout, self.api_key or "")


class OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


class _Flatten(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest) or []
        setattr(namespace, self.dest, earlier + [item for items in values for item in items])


class Flags:
    """A flag's value comes from the command line, else the environment, else its default."""

    def __init__(self, parser: argparse.ArgumentParser, env_prefix: str) -> None:
        self.parser = parser
        parser.epilog = (
            f"Every flag has an environment variable: --log-level is {env_prefix}LOG_LEVEL. "
            "Durations are in seconds."
        )
        self._group: argparse._ActionsContainer = self.parser
        self._env_prefix = env_prefix
        self._fallbacks: dict[str, tuple[Callable[[str], Any], str | None, bool]] = {}

    @classmethod
    def of_program(cls, program: str, env_prefix: str, description: str) -> "Flags":
        parser = OneLineParser(program, description=description, allow_abbrev=False)
        parser.add_argument("--version", action="version", version=version())
        return cls(parser, env_prefix)

    def begin_group(self, title: str) -> None:
        self._group = self.parser.add_argument_group(title)

    def add(
        self,
        flag: str,
        convert: Callable[[str], Any],
        default: str | None,
        metavar: str,
        purpose: str,
        repeatable: bool = False,
    ) -> None:
        """`default` is written as it would be on the command line."""
        notes = ["repeatable"] * repeatable + ([f"default: {default}"] if default else [])
        action = self._group.add_argument(
            flag,
            type=explained(convert),
            action="append" if repeatable else "store",
            metavar=metavar,
            help=f"{purpose} ({'; '.join(notes)})" if notes else purpose,
        )
        self._fallbacks[action.dest] = convert, default, repeatable

    def add_list(
        self, flag: str, convert: Callable[[str], Any], metavar: str, purpose: str
    ) -> None:
        """A flag whose values follow it, separated by spaces or commas."""

        def items(text: str) -> list[Any]:
            return [convert(item.strip()) for item in text.strip(", ").split(",")]

        action = self._group.add_argument(
            flag, type=explained(items), action=_Flatten, nargs="+", metavar=metavar, help=purpose
        )
        self._fallbacks[action.dest] = convert, None, True

    def add_switch(self, flag: str, purpose: str) -> None:
        action = self._group.add_argument(flag, action="store_true", default=None, help=purpose)
        self._fallbacks[action.dest] = yes_or_no, "no", False

    def add_shared(self, port: int, register_port: int) -> None:
        add = self.add
        add("--host", parse_host, "127.0.0.1", "HOST", "where every listener binds")
        add("--port", port_number, str(port), "PORT", "HTTP port")
        add("--register-port", port_number, str(register_port), "PORT", "port for registrations")
        add("--advertise", reachable_address, None, "ADDRESS", "our HTTP address, as told to peers")
        add("--ssl-certfile", str, None, "FILE", "serve HTTPS with this PEM certificate")
        add("--ssl-keyfile", str, None, "FILE", "its key, if that is in another file")
        add("--max-body-size", byte_size, "128MiB", "SIZE", "largest request body")
        add("--max-buffered-size", byte_size, "2GiB", "SIZE", "of all open requests' bodies")
        reply = "largest event, or reply that is not streamed, that an engine may send"
        add("--max-reply-size", byte_size, "256MiB", "SIZE", reply)
        add("--request-timeout", positive_seconds, "60", "SECONDS", "for a client to send its body")
        add("--drain-timeout", seconds, "300", "SECONDS", "for open requests, after a signal")
        add("--api-key", client_key, None, "KEY", "the key that clients must send")
        add("--admin-key", client_key, None, "KEY", "for admin routes; without it, loopback only")
        add("--otlp-endpoint", traces_url, None, "URL", "send OpenTelemetry spans there, by HTTP")
        networks = "who may reach the ports for engines that have no key"
        add("--allow-network", network, None, "CIDR", networks, repeatable=True)
        self.add_for_members()

    def add_for_members(self) -> None:
        add = self.add
        add("--cluster-key", ClusterKey.derive, None, "PASSPHRASE", "guards and encrypts ZeroMQ")
        add("--engine-api-key", api_key, None, "KEY", "key for engines (default: $OPENAI_API_KEY)")
        add("--probe-interval", positive_seconds, "2", "SECONDS", "between an engine's probes")
        add("--probe-timeout", positive_seconds, "2", "SECONDS", "for its answer to one")
        add("--log-level", one_of("debug", "info", "warning", "error"), "info", "LEVEL", "to log")
        add("--log-format", one_of("text", "json"), "text", "FORMAT", "text or json")

    def parse(self, argv: Sequence[str] | None) -> dict[str, Any]:
        return self.complete(self.parser.parse_args(argv))

    def complete(self, given: argparse.Namespace) -> dict[str, Any]:
        """Each flag's value, whether or not it was on the command line."""
        values = {name: getattr(given, name) for name in self._fallbacks}
        for name in self._fallbacks:
            if values[name] is None:
                values[name] = self._fall_back(name)
        if values.get("admin_key") and values["admin_key"] == values["api_key"]:
            self.parser.error("--admin-key is the same as --api-key, which every client has")
        if values["engine_api_key"] is None:
            key = os.environ.get("OPENAI_API_KEY", "")
            values["engine_api_key"] = self._convert(api_key, key, "OPENAI_API_KEY")
        return values

    def _fall_back(self, name: str) -> Any:
        convert, default, repeatable = self._fallbacks[name]
        variable = self._env_prefix + name.upper()
        text = os.environ.get(variable, "").strip() or default
        if name in _GUARDS and text is None and variable in os.environ:
            self.parser.error(f"${variable}: it is empty")
        if repeatable:
            items = filter(None, _LIST_SEPARATOR.split(text or ""))
            return [self._convert(convert, item, variable) for item in items]
        return None if text is None else self._convert(convert, text, variable)

    def _convert(self, convert: Callable[[str], T], text: str, variable: str) -> T:
        try:
            return convert(text)
        except ValueError as error:
            self.parser.error(f"${variable}: {error}")


def version() -> str:
    try:
        return metadata.version("lockstep-proxy")
    except metadata.PackageNotFoundError:
        return "unknown (not installed)"


def explained(convert: Callable[[str], T]) -> Callable[[str], T]:
    """argparse hides the text of a ValueError."""

    def converted(text: str) -> T:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return converted


def reject_repeats(flags: Flags, flag: str, specs: Sequence[EndpointSpec]) -> None:
    addresses = [spec.address for spec in specs]
    for address in addresses:
        if addresses.count(address) > 1:
            flags.parser.error(f"argument {flag}: {address} is named twice")
