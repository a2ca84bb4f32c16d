"""A Quart app with no routes yet, and what its routes use to read and refuse a request."""

import asyncio
import functools
import math
import re
from collections.abc import AsyncIterator
from typing import Any, cast

from quart import Quart, Request, Response, request, websocket
from quart.wrappers import BaseRequestWebsocket
from quart.wrappers.request import Body
from werkzeug.exceptions import HTTPException

from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import Admission, BodyMemory
from proxy_core.http.messages import Headers, Reply
from proxy_core.server.bodies import discard_upload, read_upload, refusal
from proxy_core.server.callers import Caller
from proxy_core.server.hypercorn_bridge import Wire

# A route that wants the body always asks for it before this many bytes have arrived.
_MOST_UNASKED = 2**20
_CALLER = "lockstep.caller"
_ORIGIN = re.compile("^(https?://[^/]*)?/*")
_SLASHES = re.compile("//+")
# What follows this is a model's name, which may be an absolute path or a URL.
_BEFORE_MODEL_NAME = re.compile("/+v1/+models/")


class _Body(Body):
    """Quart would buffer every byte of an upload, even if no route reads it."""

    _room: float = _MOST_UNASKED

    def append(self, data: bytes) -> None:
        self._room -= len(data)
        if self._room >= 0:
            super().append(data)
        else:
            self.clear()

    def keep(self) -> None:
        if self._room < 0:
            raise ProxyError(500, "the proxy dropped the request body before it was read")
        self._room = math.inf

    def drop(self) -> None:
        self._room = -1
        self.clear()


class _Request(Request):
    body_class = _Body
    # No route depends on the Host header, and Quart's router fails on one that is not a DNS name.
    host = "localhost"


def bare_app() -> Quart:
    """Return an app that reports errors in the same JSON as vLLM."""
    app = Quart(__name__, static_folder=None)
    app.request_class = _Request
    app.asgi_app = functools.partial(_with_single_slashes, app.asgi_app)  # type: ignore[method-assign]
    # vLLM takes a path with a slash at its end too, by a redirect.
    app.url_map.strict_slashes = app.url_map.merge_slashes = False
    # We limit the body ourselves, and a stream may last as long as it likes.
    app.config.update(MAX_CONTENT_LENGTH=None, RESPONSE_TIMEOUT=None)

    @app.before_request
    async def refuse_two_lengths() -> Response | None:
        # A proxy in front of us may have believed the other one, and seen another request.
        caller = caller_of(request)
        if b"transfer-encoding" in caller.by_name and b"content-length" in caller.by_name:
            error = ProxyError(400, "send Content-Length or Transfer-Encoding, but not both")
            return as_response(refusal(caller, error, closes=True), request.body)
        return None

    @app.after_request
    async def finish_request(response: Response) -> Response:
        # The route has returned, and a client can keep us from answering for as long as it likes.
        drop_upload(request)
        if Wire.of(request.scope).client.closes_when_idle and request.http_version == "1.1":
            response.headers["connection"] = "close"
        return response

    @app.before_websocket
    async def refuse_websockets() -> Response:
        # On a 426, Codex turns to HTTP without retrying.
        error = ProxyError(426, "this server has no WebSockets; send the request over plain HTTP")
        reply = refusal(caller_of(websocket), error, closes=websocket.http_version == "1.1")
        return Response(reply.body, error.status, as_text(reply.head.headers))

    @app.errorhandler(ProxyError)
    async def in_the_engines_shape(error: ProxyError) -> Response:
        return refuse(request, error)

    @app.errorhandler(HTTPException)
    async def no_such_route(error: HTTPException) -> Response:
        message = f"{error.name}: {request.method} {request.path[:200]}"
        response = refuse(request, ProxyError(error.code or 500, message))
        response.headers.extend(pair for pair in error.get_headers() if pair[0] == "Allow")
        return response

    return app


def caller_of(request: BaseRequestWebsocket) -> Caller:
    scope: Any = request.scope
    if _CALLER not in scope:
        client, headers = Wire.of(scope).client, list(scope["headers"])
        line = request.method, request.path, request.query_string, request.http_version
        scope[_CALLER] = Caller(
            *line, headers, dict(reversed(headers)), client.peer.host, client.own
        )
    return cast(Caller, scope[_CALLER])


def client_host(request: Request) -> str:
    """Return the connection's peer. Headers are ignored, because a client can forge them."""
    return Wire.of(request.scope).client.peer.host


def upload_of(request: Request) -> AsyncIterator[bytes]:
    """The caller must read all of the body, and enforce its own limit on the size."""
    cast(_Body, request.body).keep()
    return request.body


def drop_upload(request: Request) -> None:
    cast(_Body, request.body).drop()


async def read_body(request: Request, admission: Admission) -> bytes | bytearray:
    """Read the body of a request that is not relayed, within the admission's limits."""
    memory = BodyMemory(admission)
    cast(asyncio.Task[None], asyncio.current_task()).add_done_callback(memory.release)
    try:
        return await read_upload(caller_of(request), upload_of(request), admission, memory, False)
    except ProxyError:
        memory.release()
        raise


def refuse(request: Request, error: ProxyError) -> Response:
    return as_response(refusal(caller_of(request), error), request.body)


def as_response(refusal: Reply, upload: AsyncIterator[bytes]) -> Response:
    async def answer_then_discard() -> AsyncIterator[bytes]:
        yield refusal.body
        await discard_upload(upload, refusal.head.status)

    response = Response(answer_then_discard(), refusal.head.status, as_text(refusal.head.headers))
    response.content_length = len(refusal.body)
    return response


def as_text(headers: Headers) -> Any:
    """Quart writes headers in UTF-8."""
    return [(name.decode(), value.decode(errors="replace")) for name, value in headers]


async def _with_single_slashes(app: Any, scope: Any, receive: Any, send: Any) -> None:
    """A client whose base URL ends in a slash calls `/v1//chat/completions`."""
    # Quart fails on some paths that do not start with a slash.
    path = scope["path"] = _ORIGIN.sub("/", scope.get("path", ""))
    if "//" in path:
        end = start.end() if (start := _BEFORE_MODEL_NAME.match(path)) else len(path)
        scope["path"] = _SLASHES.sub("/", path[:end]) + path[end:]
    await app(scope, receive, send)
