"""Quart, less the work that it does on every request for features that we do not use."""

import re
from collections.abc import Callable
from typing import Any

from quart import Quart, Request, Response
from quart.ctx import RequestContext
from quart.globals import request_ctx
from quart.sessions import NullSession
from quart.typing import ResponseTypes
from quart.wrappers import BaseRequestWebsocket
from werkzeug.routing import MapAdapter

_NO_SESSION = NullSession()
_MOST_ADAPTERS = 64
_SLASHES = re.compile("//+")
# What follows this is a model's name, which may be an absolute path or a URL.
_BEFORE_MODEL_NAME = re.compile("/+v1/+models/")


class LeanQuart(Quart):
    """Has routes and error handlers. Sessions, and hooks around a request, do not work in it."""

    def __init__(self, name: str) -> None:
        super().__init__(name, static_folder=None)
        self._adapters: dict[object, MapAdapter | None] = {}
        self._guard: Callable[[Request], None] = lambda request: None

    def guard(self, check: Callable[[Request], None]) -> None:
        """Have `check` see each request before its route does. It refuses one by raising."""
        self._guard = check

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        # This comes first, so that every guard and every route sees the same path.
        if "//" in scope.get("path", ""):
            scope["path"] = _with_single_slashes(scope["path"])
        await self.asgi_app(scope, receive, send)

    def create_url_adapter(self, request: BaseRequestWebsocket | None) -> MapAdapter | None:
        if request is None:
            return None
        # An adapter is made from these alone, and matching does not change it.
        host = request.headers.get("host", request.server)
        key = request.method, request.scheme, host, request.path, request.query_string
        if key not in self._adapters:
            if len(self._adapters) >= _MOST_ADAPTERS:
                self._adapters.clear()
            self._adapters[key] = super().create_url_adapter(request)
        return self._adapters[key]

    def request_context(self, request: Request) -> RequestContext:
        return RequestContext(self, request, _NO_SESSION)

    async def full_dispatch_request(
        self, request_context: RequestContext | None = None
    ) -> ResponseTypes:
        try:
            self._guard((request_context or request_ctx).request)
            result = await self.dispatch_request(request_context)
        except Exception as error:
            return await self.make_response(await self.handle_user_exception(error))
        return result if isinstance(result, Response) else await self.make_response(result)

    async def do_teardown_request(self, *_: object, **__: object) -> None:
        pass

    async def do_teardown_appcontext(self, *_: object, **__: object) -> None:
        pass


def _with_single_slashes(path: str) -> str:
    """A client whose base URL ends in a slash calls `/v1//chat/completions`."""
    end = start.end() if (start := _BEFORE_MODEL_NAME.match(path)) else len(path)
    return _SLASHES.sub("/", path[:end]) + path[end:]
