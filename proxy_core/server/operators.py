"""Who may look at a proxy, and who may steer it."""

import hashlib
import hmac

from quart import Request

from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import has_key
from proxy_core.server.intake import client_host
from registry.address import Address


class Operators:
    def __init__(self, admin_key: str | None, has_api_key: bool) -> None:
        self._key = admin_key
        self._has_api_key = has_api_key

    def check_admin(self, request: Request, incarnation: str = "") -> None:
        """With an `incarnation`, a front door's pass for that process will do too."""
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
        # A client's key does not entitle it to the addresses of the engines.
        if self._has_api_key:
            self.check_admin(request)

    def pass_for(self, incarnation: str) -> str:
        """Whoever registers can pose as a DP proxy, so none is ever sent the key itself."""
        if not self._key:
            return ""
        return hmac.new(self._key.encode(), incarnation.encode(), hashlib.sha256).hexdigest()
