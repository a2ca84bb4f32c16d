"""Network addresses, in every spelling that flags and heartbeats use."""

import contextlib
import ipaddress
import re
import socket

import msgspec

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
_IPV6 = re.compile(r"[0-9a-f:.]+(?:%[a-z0-9._-]+)?")
_SPELLING = re.compile(
    r"(?:(?P<scheme>https?|tcp)://)?"
    r"(?P<host>\[[^\]/]+\]|[^/]+?)"
    r"(?::(?P<port>[0-9]+))?"
    r"(?P<path>/(?!/).*)?",
    re.IGNORECASE,
)
# Nothing in these needs escaping, so legs and probes send the same bytes.
_SEGMENT = re.compile(r"(?!\.\.?$)[A-Za-z0-9._~:@-]+")
_API_ROUTE = re.compile(r"/v1(?:/(?:chat/)?completions|/responses|/messages|/models)?$")
_LOOPBACK_V4 = re.compile(r"127\.[0-9.]+")
_LONGEST = 300


class Address(msgspec.Struct, frozen=True, cache_hash=True):
    """A host, a port and perhaps a path, normalised so that two spellings compare equal."""

    host: str
    port: int
    tls: bool = False
    path: str = ""  # it comes before every route, as at a gateway

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read `host:port`, `[::1]:port` or a URL. Raises ValueError with the reason."""
        match = _SPELLING.fullmatch(text.strip()) if len(text) <= _LONGEST else None
        if not match:
            raise ValueError(f"{text[:_LONGEST]!r} is not host:port or an http(s):// URL")
        scheme = (match["scheme"] or "").lower()
        port = int(match["port"]) if match["port"] else _DEFAULT_PORTS.get(scheme)
        if port is None:
            raise ValueError(f"{text!r} has no port number; write host:port")
        if not 0 < port < 65536:
            raise ValueError(f"the port of {text!r} is not between 1 and 65535")
        return cls(parse_host(match["host"]), port, scheme == "https", _path(match["path"] or ""))

    @classmethod
    def parse_without_path(cls, text: str) -> "Address":
        """Read the address of a side channel or a ZeroMQ port."""
        if (address := cls.parse(text)).path:
            raise ValueError(f"{text!r} cannot have a path; write host:port")
        return address

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def location(self) -> str:
        """The URL without its scheme. Engines that share a host and a port differ in this."""
        return self.authority + self.path

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.location}"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    @property
    def is_loopback(self) -> bool:
        return self.host in ("localhost", "::1") or _LOOPBACK_V4.fullmatch(self.host) is not None

    def __str__(self) -> str:
        return self.url if self.tls else self.location


def _path(text: str) -> str:
    # OpenAI's clients take a base URL that ends in /v1, so that is how people write one.
    path = text.removesuffix("/").removesuffix("/v1")
    if not all(map(_SEGMENT.fullmatch, path.split("/")[1:])):
        raise ValueError(
            f"the path {text!r} may have only letters, digits and ._~:@- between single slashes, "
            "and no . or .. part"
        )
    if route := _API_ROUTE.search(path):
        raise ValueError(f"the path {text!r} ends in the API's own {route[0]}; leave that out")
    return path


def local_host_towards(peer: Address) -> str:
    """Find the local address that reaches the peer. This may block on DNS, or raise OSError."""
    # Connecting a UDP socket consults the routing table and sends nothing.
    family = socket.AF_INET6 if ":" in peer.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((peer.host, peer.port))
        return str(probe.getsockname()[0])


def parse_host(text: str) -> str:
    """Normalise an IP address or a host name. Raises ValueError for anything else."""
    host = text.lower().removeprefix("[").removesuffix("]")
    if all(_HOST_LABEL.fullmatch(label) for label in host.removesuffix(".").split(".")):
        return host
    if _IPV6.fullmatch(host):
        with contextlib.suppress(ValueError):
            return str(ipaddress.IPv6Address(host))
    raise ValueError(f"{text!r} is not a host name or an IP address")
