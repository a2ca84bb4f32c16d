"""Letting the web pages of some origins call the API routes."""

from collections.abc import Collection
from typing import Any

from proxy_core.http.messages import Headers, header
from proxy_core.server.web_pages import is_for_pages

_EXPOSED = (b"access-control-expose-headers", b"*")
_VARY = (b"vary", b"origin")


class Cors:
    """ASGI middleware. Quart's own extension needs hooks that our streams do not pass."""

    def __init__(self, app: Any, origins: Collection[str]) -> None:
        self._app = app
        self.configure(origins)

    def configure(self, origins: Collection[str]) -> None:
        self._origins = {origin.encode() for origin in origins}

    def __call__(self, scope: Any, receive: Any, send: Any) -> Any:
        if not (self._origins and scope["type"] == "http" and is_for_pages(scope["path"])):
            return self._app(scope, receive, send)
        origin, added = header(scope["headers"], b"origin"), [_VARY]
        if origin and self._origins & {origin, b"*"}:
            added += [(b"access-control-allow-origin", origin), _EXPOSED]
            if scope["method"] == "OPTIONS":
                added += _preflight(scope["headers"])

        async def send_with_headers(message: dict[str, Any]) -> None:
            if message["type"] == "http.response.start":
                message = message | {"headers": [*message["headers"], *added]}
            await send(message)

        return self._app(scope, receive, send_with_headers)


def _preflight(headers: Headers) -> Headers:
    # SDKs send many headers of their own, so we allow whichever are asked for.
    asked = header(headers, b"access-control-request-headers")
    return [
        (b"access-control-allow-methods", b"GET, POST"),
        (b"access-control-allow-headers", asked or b"authorization, content-type"),
        (b"access-control-max-age", b"600"),
    ]
