"""Who may read a proxy's status, and who may call its admin routes."""

import hashlib
import hmac

from quart import Request

from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import has_key
from proxy_core.server.intake import client_host
from registry.address import Address


class Operators:
    """Checks that a request comes from an operator, by the admin key or else by loopback."""

    def __init__(self, admin_key: str | None, has_api_key: bool) -> None:
        self.configure(admin_key, has_api_key)

    def configure(self, admin_key: str | None, has_api_key: bool) -> None:
        self._key = admin_key
        self._has_api_key = has_api_key

    def check_admin(self, request: Request, incarnation: str = "") -> None:
        """Refuse all but operators. With an `incarnation`, also accept `pass_for` that process."""
        if not self._key:
            # Any web page can make a browser on this machine post to loopback.
            if request.method == "POST" and "origin" in request.headers:
                raise ProxyError(403, f"without --admin-key, {request.path} is not for browsers")
            if not Address(client_host(request), 0).is_loopback:
                message = f"without --admin-key, {request.path} answers only on loopback"
                raise ProxyError(403, message)
            return
        keys = [self._key, self.pass_for(incarnation)] if incarnation else [self._key]
        if not any(has_key(list(request.scope["headers"]), key) for key in keys):
            raise ProxyError(
                401, "the admin key is missing or wrong: send Authorization: Bearer KEY"
            )

    def check_viewer(self, request: Request) -> None:
        # The status shows the engines' addresses, so a client's API key is not enough to see it.
        if self._has_api_key:
            self.check_admin(request)

    def pass_for(self, incarnation: str) -> str:
        """Derive a token that stands for the admin key at one DP proxy process.

        A PD proxy never sends the key itself, because anyone who registers can pose as a DP proxy.
        """
        if not self._key:
            return ""
        return hmac.new(self._key.encode(), incarnation.encode(), hashlib.sha256).hexdigest()
