"""Converters from an option's text to its value. Each raises ValueError with the reason."""

import contextlib
import ipaddress
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from proxy_core.config.globs import is_glob
from registry.address import Address
from registry.hosts import Network

_BYTE_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


@contextlib.contextmanager
def mistakes_in(where: object) -> Iterator[None]:
    """Put `where` in front of the reason of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def port_number(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError(f"{text!r} is not a port number from 0 to 65535")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number above 0")
    return int(text)


def amount(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"{text!r} is not a whole number")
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


def network(text: str) -> Network:
    try:
        return ipaddress.ip_network(text.strip(), strict=False)
    except ValueError:
        raise ValueError(f"{text!r} is not an IP address or a network such as 10.0.0.0/8") from None


def share(text: str) -> float:
    try:
        return seconds(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number such as 0.2") from None


def positive_number(text: str) -> float:
    if (value := share(text)) == 0:
        raise ValueError("it must be above 0")
    return value


def reachable_address(text: str) -> Address:
    if (address := Address.parse(text)).is_wildcard:
        raise ValueError(f"{text!r} is a wildcard, not an address that can be dialled")
    return address


def reachable_port(text: str) -> Address:
    Address.parse_without_path(text)
    return reachable_address(text)


def traces_url(text: str) -> str:
    url = urlsplit(text.strip())
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError(f"{text!r} is not a URL such as http://collector:4318")
    return url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl()


def one_of(*choices: str) -> Callable[[str], str]:
    def chosen(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of: {', '.join(choices)}")
        return text.lower()

    return chosen


def yes_or_no(text: str) -> bool:
    yes, no = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
    return one_of(*yes, *no)(text) in yes


def local_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def model_alias(text: str) -> tuple[str, str]:
    name, _, model = (part.strip() for part in text.partition("="))
    if not (name and model):
        raise ValueError(f"{text!r} is not NAME=MODEL")
    if is_glob(model):
        raise ValueError(f"{text!r} has * or ? in its MODEL, but only NAME may be a glob")
    return name, model


def origin(text: str) -> str:
    """Spell it as a browser does."""
    text = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[a-z\d.:_\[\]-]+", text):
        raise ValueError(f"{text!r} is not * or an origin such as https://chat.example.com")
    return text.removesuffix(":443" if text.startswith("https:") else ":80")


def entry_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,62}", text):
        raise ValueError(f"{text!r} is not a name of up to 63 letters, digits, dots and dashes")
    return text
