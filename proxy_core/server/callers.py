"""What a request's connection and headers say about who sent it. No I/O."""

import functools
from urllib.parse import urlsplit

import msgspec

from proxy_core.http.messages import Headers
from registry.address import Address

_FORWARDING_HEADERS = (
    *(b"forwarded", b"via", b"cdn-loop", b"x-forwarded", b"x-original-"),
    *(b"x-real-ip", b"x-client-ip", b"client-ip", b"true-client-ip", b"x-cluster-client-ip"),
    *(b"cf-connecting-ip", b"fastly-client-ip", b"x-envoy-", b"tailscale-"),
)


class Caller(msgspec.Struct, frozen=True):
    """The head of a request and the two ends of its connection, whichever way it came in."""

    method: str
    path: str
    query: bytes
    http_version: str
    headers: Headers
    by_name: dict[bytes, bytes]  # the first header of each name
    host: str  # the connection's peer, and not what a header claims
    own: Address  # our end of the connection

    def header(self, name: bytes) -> str:
        return self.by_name.get(name, b"").decode("latin-1")

    @property
    def body_size(self) -> int | None:
        """The size that the request declares."""
        # Only HTTP/2 lets a length through that is not a plain number.
        length = self.by_name.get(b"content-length", b"")
        return int(length) if length.isdigit() else None

    @property
    def named(self) -> Address:
        """The address in the Host header. Its port is 0 if the header has none."""
        return _split_authority(self.by_name.get(b"host", b""))

    @property
    def has_forwarding_header(self) -> bool:
        return any(name.startswith(_FORWARDING_HEADERS) for name in self.by_name)

    @property
    def is_web_page(self) -> bool:
        """A browser says so on every POST. A page can neither remove nor forge these headers."""
        return b"origin" in self.by_name or self.by_name.get(b"sec-fetch-site", b"none") != b"none"

    def why_not_local(self) -> str:
        """Return "" if a program on this host has sent the request on its own behalf."""
        if self.host != self.own.host and not Address(self.host, 0).is_loopback:
            return "answers only on this host"
        if self.is_web_page:
            return "is not for web pages"
        # nginx adds no header unless it is told to, but it names its upstream or speaks HTTP/1.0.
        names_us = self.named.is_loopback or self.named.port == self.own.port
        if self.has_forwarding_header or not names_us or self.http_version == "1.0":
            return "is not for forwarded requests"
        return ""


@functools.lru_cache(64)
def _split_authority(header: bytes) -> Address:
    authority = header.decode("latin-1")
    try:
        url = urlsplit(f"//{authority}")
        return Address((url.hostname or "").removesuffix("."), url.port or 0)
    except ValueError:
        return Address(authority, 0)
