"""Who may read a proxy's status, and who may call its admin routes."""

import hmac
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from quart import Request

from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import has_key
from proxy_core.http.messages import Headers
from proxy_core.server.quart_app import caller_of
from registry.address import Address

# With a 401, these tell `lockstep` on this host where the key is, and that we already know it.
KEY_FILE_HEADER, KEY_PROOF_HEADER = "x-lockstep-admin-key-file", "x-lockstep-admin-key-proof"


@dataclass(frozen=True, kw_only=True, repr=False)
class OperatorKeys:
    """An empty key matches nothing."""

    admin: str
    admin_file: Path | None  # where the proxy keeps an admin key that it was not given
    metrics: str
    guard_status: bool  # it shows the engines' addresses, so a client's key is not enough for it
    # A pass is derived from one of these. A PD proxy uses the first, and a DP proxy takes any.
    pass_secrets: tuple[bytes, ...]


class Operators:
    """Checks that a request comes from an operator: by key, or else by where it comes from."""

    def __init__(self, keys: OperatorKeys) -> None:
        self.configure(keys)

    def configure(self, keys: OperatorKeys) -> None:
        self._keys = keys

    def check_admin(self, request: Request, incarnation: str = "") -> None:
        """Refuse all but operators. With an `incarnation`, also accept `pass_for` that process."""
        keys, caller = self._keys, caller_of(request)
        passes = [_derive(secret, incarnation) for secret in keys.pass_secrets if incarnation]
        if _has_any(caller.headers, [keys.admin, *passes]):
            return
        if keys.admin or keys.guard_status:
            raise self._refusal("the admin key")
        if why := caller.why_not_local():
            raise ProxyError(403, f"without --admin-key, {request.path} {why}")

    def check_viewer(self, request: Request) -> None:
        if self._keys.guard_status and not self.has_viewers_key(caller_of(request).headers):
            raise self._refusal("the admin key or the --metrics-key")

    def has_viewers_key(self, headers: Headers) -> bool:
        return _has_any(headers, [self._keys.admin, self._keys.metrics])

    def pass_for(self, incarnation: str) -> str:
        """Derive a token that stands for the admin key at one DP proxy process.

        A PD proxy never sends the key itself, because anyone who registers can pose as a DP proxy.
        """
        secrets = self._keys.pass_secrets
        return _derive(secrets[0], incarnation) if secrets else ""

    def directions_to_key(self, request: Request) -> dict[str, str]:
        """Return the headers to add to a 401."""
        keys, caller = self._keys, caller_of(request)
        if not (keys.admin and keys.admin_file) or caller.why_not_local():
            return {}
        proof = key_proof(keys.admin, caller.own)
        return {KEY_FILE_HEADER: keys.admin_file.as_uri(), KEY_PROOF_HEADER: proof}

    def _refusal(self, wanted: str) -> ProxyError:
        message = f"{wanted} is missing or wrong: send Authorization: Bearer KEY"
        if not self._keys.admin:
            message += ". This proxy could not make an admin key, and its log says why"
        elif self._keys.admin_file:
            message += ". The admin key is in the file admin-key, in the proxy's --state-dir"
        return ProxyError(401, message)


def key_proof(key: str, proxy: Address) -> str:
    """Show that whoever listens at this IP address and port has the key, without giving it away."""
    # With the digest of a pass, a DP proxy could obtain a proof by choosing its incarnation.
    return _derive(key.encode(), f"the admin key of {proxy.authority}", "sha512")


def _derive(secret: bytes, text: str, digest: str = "sha256") -> str:
    return hmac.new(secret, text.encode(), digest).hexdigest()


def _has_any(headers: Headers, keys: Iterable[str]) -> bool:
    return any(has_key(headers, key) for key in keys if key)
