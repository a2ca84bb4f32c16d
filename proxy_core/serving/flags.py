"""Command lines: one-line errors, an environment variable for every flag, and the shared flags."""

import argparse
import dataclasses
import math
import os
import re
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any, NoReturn, TypeVar

from proxy_core.members.engine import EngineSpec
from registry.address import Address, parse_host

T = TypeVar("T")
S = TypeVar("S", bound="ProxySettings")

_BYTE_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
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
    probe_interval: float
    log_level: str


class OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


class Flags:
    """A flag's value comes from the command line, else the environment, else its default."""

    def __init__(self, program: str, env_prefix: str, description: str) -> None:
        self.parser = OneLineParser(
            program,
            description=description,
            epilog=f"Every flag has an environment variable: --port is {env_prefix}PORT. "
            "Durations are in seconds.",
            allow_abbrev=False,
        )
        self.parser.add_argument("--version", action="version", version=version())
        self._env_prefix = env_prefix
        self._fallbacks: dict[str, tuple[Callable[[str], Any], str | None, bool]] = {}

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
        action = self.parser.add_argument(
            flag,
            type=explained(convert),
            action="append" if repeatable else "store",
            metavar=metavar,
            help=f"{purpose} ({'; '.join(notes)})" if notes else purpose,
        )
        self._fallbacks[action.dest] = convert, default, repeatable

    def add_shared(self, port: int, register_port: int) -> None:
        add = self.add
        add("--host", parse_host, "127.0.0.1", "HOST", "where every listener binds")
        add("--port", port_number, str(port), "PORT", "HTTP port")
        add("--register-port", port_number, str(register_port), "PORT", "port for registrations")
        add("--advertise", reachable_address, None, "ADDRESS", "our HTTP address, as told to peers")
        add("--engine-api-key", api_key, None, "KEY", "key for engines (default: $OPENAI_API_KEY)")
        add("--ssl-certfile", str, None, "FILE", "serve HTTPS with this PEM certificate")
        add("--ssl-keyfile", str, None, "FILE", "its key, if that is in another file")
        add("--max-body-size", byte_size, "128MiB", "SIZE", "largest request body")
        add("--probe-interval", positive_seconds, "2", "SECONDS", "between an engine's probes")
        add("--log-level", one_of("debug", "info", "warning", "error"), "info", "LEVEL", "to log")

    def parse(self, argv: Sequence[str] | None, settings: type[S]) -> S:
        values = vars(self.parser.parse_args(argv))
        for name in self._fallbacks:
            if values[name] is None:
                values[name] = self._fall_back(name)
        if values["engine_api_key"] is None:
            key = os.environ.get("OPENAI_API_KEY", "")
            values["engine_api_key"] = self._convert(api_key, key, "OPENAI_API_KEY")
        return settings(**values)

    def _fall_back(self, name: str) -> Any:
        convert, default, repeatable = self._fallbacks[name]
        variable = self._env_prefix + name.upper()
        text = os.environ.get(variable, "").strip() or default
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


def port_number(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError(f"{text!r} is not a port number from 0 to 65535")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number above 0")
    return int(text)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{text!r} is not a number of seconds")
    return value


def positive_seconds(text: str) -> float:
    if (value := seconds(text)) == 0:
        raise ValueError("it must be above 0")
    return value


def byte_size(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9][0-9]*) ?(?:([kmg])i?)?b?", text.lower())):
        raise ValueError(f"{text!r} is not a size such as 65536, 512KiB or 128MiB")
    return int(match[1]) * _BYTE_UNITS[match[2] or ""]


def api_key(text: str) -> str:
    if not (text.strip().isascii() and text.strip().isprintable()):
        raise ValueError("the key has characters that an HTTP header cannot carry")
    return text.strip()


def reachable_address(text: str) -> Address:
    if (address := Address.parse(text)).is_wildcard:
        raise ValueError(f"{text!r} is a wildcard, not an address that can be dialled")
    return address


def one_of(*choices: str) -> Callable[[str], str]:
    def chosen(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of: {', '.join(choices)}")
        return text.lower()

    return chosen


def reject_repeats(flags: Flags, flag: str, specs: Sequence[EngineSpec]) -> None:
    addresses = [spec.address for spec in specs]
    for address in addresses:
        if addresses.count(address) > 1:
            flags.parser.error(f"argument {flag}: {address} is named twice")
