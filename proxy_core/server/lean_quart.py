"""Quart, less the work that it does on every request for features that we do not use."""

from quart import Quart, Request, Response
from quart.ctx import RequestContext
from quart.sessions import NullSession
from quart.typing import ResponseTypes
from quart.wrappers import BaseRequestWebsocket
from werkzeug.routing import MapAdapter

_NO_SESSION = NullSession()
_MOST_ADAPTERS = 64


class LeanQuart(Quart):
    """Has routes and error handlers. Sessions, and hooks around a request, do not work in it."""

    def __init__(self, name: str) -> None:
        super().__init__(name, static_folder=None)
        self._adapters: dict[object, MapAdapter | None] = {}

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
            result = await self.dispatch_request(request_context)
        except Exception as error:
            return await self.make_response(await self.handle_user_exception(error))
        return result if isinstance(result, Response) else await self.make_response(result)

    async def do_teardown_request(self, *_: object, **__: object) -> None:
        pass

    async def do_teardown_appcontext(self, *_: object, **__: object) -> None:
        pass
