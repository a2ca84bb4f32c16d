"""What a request's connection and headers say about who sent it. No I/O."""

import functools
import ipaddress
from urllib.parse import urlsplit

from quart import Request

from proxy_core.http.messages import header
from proxy_core.server.intake import client_host
from registry.address import Address

_FORWARDING_HEADERS = (
    *(b"forwarded", b"via", b"cdn-loop", b"x-forwarded", b"x-original-"),
    *(b"x-real-ip", b"x-client-ip", b"client-ip", b"true-client-ip", b"x-cluster-client-ip"),
    *(b"cf-connecting-ip", b"fastly-client-ip", b"x-envoy-", b"tailscale-"),
)


def own_address(request: Request) -> Address:
    """Return our end of the request's connection."""
    host, port = request.scope["server"] or ("", 0)
    return Address(host.removeprefix("::ffff:"), port or 0)


def named_address(request: Request) -> Address:
    """Return the address in the Host header. Its port is 0 if the header has none."""
    return _split_authority(header(request.scope["headers"], b"host").decode("latin-1"))


def has_forwarding_header(request: Request) -> bool:
    return any(name.startswith(_FORWARDING_HEADERS) for name, _ in request.scope["headers"])


def is_from_web_page(request: Request) -> bool:
    """A browser says so on every POST, and a page can neither remove nor forge these headers."""
    return any(
        name == b"origin" or (name == b"sec-fetch-site" and value != b"none")
        for name, value in request.scope["headers"]
    )


def why_not_local(request: Request) -> str:
    """Return "" if a program on this host has sent the request on its own behalf."""
    peer, own, named = client_host(request), own_address(request), named_address(request)
    if peer != own.host and not Address(peer, 0).is_loopback:
        return "answers only on this host"
    if is_from_web_page(request):
        return "is not for web pages"
    # nginx adds no header unless it is told to, but it names its upstream or speaks HTTP/1.0.
    names_us = named.is_loopback or named.port == own.port
    if has_forwarding_header(request) or not names_us or request.http_version == "1.0":
        return "is not for forwarded requests"
    return ""


@functools.lru_cache(64)
def is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


@functools.lru_cache(64)
def _split_authority(authority: str) -> Address:
    try:
        url = urlsplit(f"//{authority}")
        return Address((url.hostname or "").removesuffix("."), url.port or 0)
    except ValueError:
        return Address(authority, 0)
