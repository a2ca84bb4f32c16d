"""What web pages may do: CORS for those that the operator allows, and a guard against the rest.

A browser reaches loopback and private networks on behalf of any site that its user visits. The site
can post to us from its own origin, or make its own name resolve to our address (DNS rebinding), and
then it can read the answers too. An API key stops both, so the guard stands in for one. No I/O.
"""

import functools
import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from proxy_core.api import ROUTES
from proxy_core.errors import ProxyError
from proxy_core.http import paths
from proxy_core.http.messages import REQUEST_ID, Headers
from proxy_core.server.callers import Caller
from registry.address import Address

# Balancers probe these under any name, and none of them tells or changes anything.
_HARMLESS = frozenset(["/", "/live", "/healthcheck", paths.HEALTH, paths.READY])
# --allowed-origins covers these. It never covers the status or an admin route.
_FOR_PAGES = frozenset([*ROUTES, paths.MODELS, paths.TOKENIZER_INFO, paths.VERSION, paths.HEALTH])
# No one can register a name under these. A name without a dot is as private.
_PRIVATE_SUFFIXES = (".localhost", ".localdomain", ".local", ".internal", ".svc", ".home.arpa")
_VARY = (b"vary", b"origin")


class WebPages:
    """Knows the allowed origins, and the names under which this host may be called."""

    def __init__(self, host: str, advertised: Address | None, behind_front_door: bool) -> None:
        self._is_on_loopback = Address(host, 0).is_loopback
        self._own_names = {host, socket.gethostname().lower(), advertised and advertised.host}
        self._behind_front_door = behind_front_door
        self.allow(())

    def allow(self, origins: Collection[str]) -> None:
        self._origins = set(origins)
        self._allowed_names = {urlsplit(origin).hostname for origin in origins}

    def cors_headers(self, caller: Caller) -> Headers:
        """Return the headers to add to any reply to this request."""
        if not (self._origins and _is_for_pages(caller.path)):
            return []
        if not self._is_allowed(caller):
            return [_VARY]
        headers = [
            _VARY,
            (b"access-control-allow-origin", caller.by_name[b"origin"]),
            (b"access-control-expose-headers", b"*"),
        ]
        if caller.method == "OPTIONS":
            # SDKs send many headers of their own, so we allow whichever are asked for.
            asked = caller.by_name.get(b"access-control-request-headers")
            headers += [
                (b"access-control-allow-methods", b"GET, POST"),
                (b"access-control-allow-headers", asked or b"authorization, content-type"),
                (b"access-control-max-age", b"600"),
            ]
        return headers

    def check(self, caller: Caller) -> None:
        """Refuse a request that a web page may have made without the operator's leave."""
        if caller.path in _HARMLESS or (self._origins and self._is_allowed(caller)):
            return
        name = caller.named.host
        is_our_name = _is_private(name) or name in self._own_names or name in self._allowed_names
        is_posted_by_page = caller.method == "POST" and caller.is_web_page
        if is_posted_by_page and not self._trusts_origin(caller, is_our_name):
            origin = caller.header(b"origin") or "another site"
            raise self._refusal(f"a web page of {origin!r:.100} may not post here")
        if not is_our_name and self._may_be_rebound(caller):
            why = f"{name!r:.100} is not a name of this host, so a web page may be using it"
            raise self._refusal(why, "call localhost, send X-Forwarded-For from a reverse proxy, ")

    def _is_allowed(self, caller: Caller) -> bool:
        origin = caller.header(b"origin")
        return bool(origin and self._origins & {origin, "*"} and _is_for_pages(caller.path))

    def _trusts_origin(self, caller: Caller, is_our_name: bool) -> bool:
        scheme, _, authority = caller.header(b"origin").partition("://")
        # A reverse proxy serves the page beside us. Its certificate rules out rebinding.
        if scheme == "https" and caller.header(b"sec-fetch-site") == "same-origin":
            return True
        if authority and authority == caller.header(b"host"):
            return is_our_name
        # A router has passed its client's Origin on. A page would need a preflight for this header.
        return self._behind_front_door and REQUEST_ID in caller.by_name

    def _may_be_rebound(self, caller: Caller) -> bool:
        """On a network we have names that we do not know, and whoever is there can read anyway."""
        # A page can forge a forwarding header, but must name the port that it connects to.
        is_forwarded = caller.named.port != caller.own.port and caller.has_forwarding_header
        if is_forwarded or not caller.own.is_loopback:
            return False
        return self._is_on_loopback or _may_be_a_browser(caller)

    def _refusal(self, why: str, cures: str = "") -> ProxyError:
        if not self._behind_front_door:
            cures += "name the origin in --allowed-origins, "
        if cures:
            cures += "or "
        return ProxyError(403, f"{why}; {cures}give the proxy an --api-key")


def _is_for_pages(path: str) -> bool:
    return path.rstrip("/") in _FOR_PAGES or path.startswith(f"{paths.MODELS}/")


@functools.lru_cache(64)
def _is_private(name: str) -> bool:
    """Whether no stranger can make the name resolve to us."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_SUFFIXES)
    return True


def _may_be_a_browser(caller: Caller) -> bool:
    # A page can change its User-Agent in Firefox, but cannot remove Accept-Language.
    is_mozilla = caller.header(b"user-agent").startswith("Mozilla/")
    return is_mozilla or b"accept-language" in caller.by_name
