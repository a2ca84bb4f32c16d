"""Finding the admin key that a proxy on this host has made for itself.

The proxy's 401 names the key's file, whatever its state directory is. We send the key only to an
address that has proved that it knows the key, so no other server can obtain it, even on loopback.
"""

import asyncio
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from proxy_core.config import admin_key
from proxy_core.server.operators import KEY_FILE_HEADER, KEY_PROOF_HEADER, key_proof
from registry.address import Address

_REACHED_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Found(NamedTuple):
    """A key, and the one IP address and port to which it may be sent."""

    key: str
    address: Address


async def find(proxy: Address, refusal_headers: Mapping[str, str]) -> Found | None:
    try:
        path = Path(url2pathname(urlsplit(refusal_headers.get(KEY_FILE_HEADER, "")).path))
        if path.name != admin_key.FILE_NAME or not path.is_file():
            return None
        key = admin_key.read(path)
        loop = asyncio.get_running_loop()
        resolved = await loop.getaddrinfo(proxy.host, proxy.port, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return None
    for *_, (ip, *_) in resolved:
        address = Address(_REACHED_BY_WILDCARD.get(str(ip), str(ip)), proxy.port, proxy.tls)
        if key_proof(key, address) == refusal_headers.get(KEY_PROOF_HEADER):
            return Found(key, address)
    return None
