"""Keeping web pages away from a proxy that asks for no API key. No I/O.

A browser reaches loopback and private networks on behalf of any site that its user visits. The site
can post to us from its own origin, or make its own name resolve to our address (DNS rebinding), and
then it can read the answers too. A key stops both, so these checks stand in for one.
"""

import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from quart import Request

from proxy_core.api import ROUTES
from proxy_core.errors import ProxyError
from proxy_core.server import callers
from proxy_core.vllm import probes
from registry.address import Address

# Balancers probe these under any name, and none of them tells or changes anything.
_HARMLESS = frozenset(["/", "/live", "/healthcheck", probes.HEALTH])
# No one can register a name under these. A name without a dot is as private.
_PRIVATE_SUFFIXES = (".localhost", ".localdomain", ".local", ".internal", ".svc", ".home.arpa")


class WebPages:
    """Refuses the requests that a web page may have made without the operator's leave."""

    def __init__(self, host: str, advertised: Address | None, behind_front_door: bool) -> None:
        self._is_on_loopback = Address(host, 0).is_loopback
        self._own_names = {host, socket.gethostname().lower(), advertised and advertised.host}
        self._behind_front_door = behind_front_door
        self.allow(())

    def allow(self, origins: Collection[str]) -> None:
        self._origins = set(origins)
        self._allowed_names = {urlsplit(origin).hostname for origin in origins}

    def check(self, request: Request) -> None:
        if request.path in _HARMLESS or self._is_allowed(request):
            return
        named = callers.named_address(request)
        is_our_name = self._is_our_name(named.host)
        is_posted_by_page = request.method == "POST" and callers.is_from_web_page(request)
        if is_posted_by_page and not self._trusts_origin(request, is_our_name):
            origin = request.headers.get("origin", "another site")
            raise self._refusal(f"a web page of {origin!r:.100} may not post here")
        if not is_our_name and self._may_be_rebound(request, named):
            why = f"{named.host!r:.100} is not a name of this host, so a web page may be using it"
            raise self._refusal(why, "call localhost, send X-Forwarded-For from a reverse proxy, ")

    def _is_allowed(self, request: Request) -> bool:
        origin = self._origins and request.headers.get("origin")
        return bool(origin and self._origins & {origin, "*"} and is_for_pages(request.path))

    def _is_our_name(self, name: str) -> bool:
        return (
            "." not in name
            or callers.is_ip_address(name)
            or name.endswith(_PRIVATE_SUFFIXES)
            or name in self._own_names
            or name in self._allowed_names
        )

    def _trusts_origin(self, request: Request, is_our_name: bool) -> bool:
        scheme, _, authority = request.headers.get("origin", "").partition("://")
        # A reverse proxy serves the page beside us. Its certificate rules out rebinding.
        if scheme == "https" and request.headers.get("sec-fetch-site") == "same-origin":
            return True
        if authority == request.headers.get("host"):
            return is_our_name
        # A router has passed its client's Origin on. A page would need a preflight for this header.
        return self._behind_front_door and "x-request-id" in request.headers

    def _may_be_rebound(self, request: Request, named: Address) -> bool:
        """On a network we have names that we do not know, and whoever is there can read anyway."""
        own = callers.own_address(request)
        # A page can forge a forwarding header, but must name the port that it connects to.
        if not own.is_loopback or (
            named.port != own.port and callers.has_forwarding_header(request)
        ):
            return False
        return self._is_on_loopback or _may_be_a_browser(request)

    def _refusal(self, why: str, cures: str = "") -> ProxyError:
        if not self._behind_front_door:
            cures += "name the origin in --allowed-origins, "
        return ProxyError(403, f"{why}; {cures}{'or ' * bool(cures)}give the proxy an --api-key")


def is_for_pages(path: str) -> bool:
    """Whether --allowed-origins covers the path. It never covers the status or an admin route."""
    others = (probes.MODELS, probes.VERSION, probes.HEALTH)
    bare = path.rstrip("/")
    return bare in ROUTES or bare in others or path.startswith(f"{probes.MODELS}/")


def _may_be_a_browser(request: Request) -> bool:
    # A page can change its User-Agent in Firefox, but cannot remove Accept-Language.
    headers = request.headers
    return "accept-language" in headers or headers.get("user-agent", "").startswith("Mozilla/")
