"""Turning a Quart request into an exchange, and running that exchange on its connection."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable
from typing import cast

from hypercorn.typing import ASGIReceiveCallable, ASGIReceiveEvent, ASGISendCallable
from quart import Request, Response
from quart.asgi import ASGIHTTPConnection, ASGIWebsocketConnection
from quart.typing import ResponseTypes

from proxy_core.api import nearest_route
from proxy_core.api.route import Route, error_headers
from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import Admission, BodyClaim
from proxy_core.exchange.exchange import Exchange, client_request_id, printable
from proxy_core.exchange.exchanges import Exchanges
from proxy_core.exchange.public_errors import public_error
from proxy_core.http.body import RequestBody, is_utf8, utf8_slices
from proxy_core.http.fields import ItemCount
from proxy_core.http.messages import Headers
from proxy_core.server.connection import ClientConnection
from proxy_core.server.descriptors import OutOfDescriptors
from proxy_core.server.http_server import acceptor_of
from proxy_core.server.inbox import Inbox
from proxy_core.server.sinks import AsgiSink, DirectSink
from proxy_core.server.upload import Upload

log = logging.getLogger(__name__)

_DISCARD_SECONDS = 5.0
_AT_END_KEY = "lockstep.at_end"
_MOST_HEADERS = 256
# A DP proxy must take whatever a front door has taken, with the headers that it then added.
_ADDED_BY_A_FRONT_DOOR = 16


class Relayed(Response):
    """A response that tells `RelayingConnection` to run an exchange in its place."""

    def __init__(self, exchange: Exchange, exchanges: Exchanges) -> None:
        # Nothing reads the status, the headers or the body, so we save making them.
        self.timeout = None
        self.exchange = exchange
        self.exchanges = exchanges


class RelayingConnection(ASGIHTTPConnection):
    """Runs a request in Hypercorn's task for it, which is cancelled when the client leaves.

    Quart would start one more task for the route, and another for the request's messages.
    """

    async def __call__(self, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        inbox, request = cast(Inbox, receive), self._create_request_from_scope(send)
        ClientConnection.of(self.scope).note_request()
        self._task, self._upload = asyncio.current_task(), Upload.of(request)
        if request.method != "POST":
            self._upload.drop()
        at_end: list[Callable[[], None]] = []
        self.scope["state"][_AT_END_KEY] = at_end
        inbox.listen(self._take)
        try:
            await self.handle_request(request, send)
        except asyncio.CancelledError:
            pass  # the task is about to end, and the traceback would keep the prompt in memory
        finally:
            inbox.close()
            while at_end:
                at_end.pop()()

    def _take(self, message: ASGIReceiveEvent) -> None:
        if message["type"] == "http.request":
            self._upload.append(message["body"])
            if not message["more_body"]:
                self._upload.set_complete()
        else:
            self._cancel()

    def _cancel(self) -> None:
        assert self._task
        self._task.cancel()

    async def _send_response(self, send: ASGISendCallable, response: ResponseTypes) -> None:
        # The route has returned, and a client can keep us from answering for as long as it likes.
        self._upload.drop()
        if not isinstance(response, Relayed):
            await super()._send_response(send, response)
            return
        client = ClientConnection.of(self.scope)
        if self.scope["http_version"] == "1.1":
            sink: AsgiSink | DirectSink = DirectSink(send, response.exchange, client)
        else:
            sink = AsgiSink(send, response.exchange)
        client.on_gone.add(self._cancel)
        try:
            await response.exchanges.run(response.exchange, sink)
        finally:
            client.on_gone.discard(self._cancel)
            sink.close()


class NoWebSockets(ASGIWebsocketConnection):
    """Refuses every WebSocket with 426, on which Codex turns to HTTP without retrying."""

    async def __call__(self, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        cast(Inbox, receive).close()
        error = ProxyError(426, "this server has no WebSockets; send the request over plain HTTP")
        body = nearest_route(self.scope["path"]).error_body(error)
        headers = [*error_headers(error), (b"content-length", b"%d" % len(body))]
        if self.scope["http_version"] == "1.1":
            headers.append((b"connection", b"close"))
        await send({"type": "websocket.http.response.start", "status": 426, "headers": headers})
        await send({"type": "websocket.http.response.body", "body": body, "more_body": False})


async def accept(request: Request, route: Route, exchanges: Exchanges) -> Response:
    """Admit the request and read its body. The response either refuses it or will run it."""
    headers, acceptor = list(request.scope["headers"]), acceptor_of(request.scope)
    forwarded = exchanges.behind_front_door
    try:
        ticket = exchanges.admit(headers)
        _at_end(request, ticket.close)
        headers = _checked(headers, forwarded)
        client = ClientConnection.of(request.scope)
        acceptor.admit(client, request.http_version == "2")
        _at_end(request, functools.partial(acceptor.release, client))
        body = await _read_json(request, exchanges.admission, ticket.claim, forwarded)
        await acceptor.until_room()
    except ProxyError as error:
        exchanges.observer.count(route, error.status)
        request_id = printable(client_request_id(headers))
        fields = {"request_id": request_id, "route": route.path, "status": error.status}
        who = f"id={request_id} from {client_host(request)}"
        log.info("%s %s: %d %s", route.path, who, error.status, error, extra={"fields": fields})
        response = refusal(request, public_error(error))
        if exchanges.draining or isinstance(error, OutOfDescriptors):
            response.headers["connection"] = "close"
        return response
    target = route.path.encode()
    if request.query_string:
        target += b"?" + request.query_string
    return Relayed(Exchange.of(route, target, headers, body, forwarded, ticket.tenant), exchanges)


def _checked(headers: Headers, behind_front_door: bool) -> Headers:
    most = _MOST_HEADERS + _ADDED_BY_A_FRONT_DOOR * behind_front_door
    if len(headers) > most:
        raise ProxyError(431, f"the request is over the limit of {most} headers")
    if behind_front_door:
        return headers
    # Only a DP proxy takes control headers.
    return [pair for pair in headers if not pair[0].startswith(b"x-lockstep-")]


async def _read_json(
    request: Request, admission: Admission, claim: BodyClaim, forwarded: bool
) -> RequestBody:
    data = await _read(request, admission, claim, forwarded)
    if not is_utf8(data):
        data = await _transcoded(data, claim)
    return RequestBody.parse(data, forwarded)


async def _transcoded(data: bytearray, claim: BodyClaim) -> bytearray:
    utf8 = bytearray()
    for part in utf8_slices(data):
        utf8 += part
        await asyncio.sleep(0)
    # Text can be longer in UTF-8 than it was in UTF-16.
    if (growth := len(utf8) - len(data)) > 0:
        claim.grow(growth)
    return utf8


def refusal(request: Request, error: ProxyError) -> Response:
    """Answer at once, but read the rest of the upload: closing early could lose the answer."""
    answer = nearest_route(request.path).error_body(error)
    patience = 0 if error.status == 408 else _DISCARD_SECONDS

    async def answer_then_discard(upload: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        yield answer
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                async for _ in upload:
                    pass

    headers = {name.decode(): value.decode() for name, value in error_headers(error)}
    response = Response(answer_then_discard(request.body), error.status, headers)
    response.content_length = len(answer)
    if client_id := client_request_id(list(request.scope["headers"])):
        response.headers["x-request-id"] = client_id.decode(errors="replace")
    return response


async def read_body(request: Request, admission: Admission) -> bytearray:
    """Read the body of a request that is not relayed, within the admission's limits."""
    claim = BodyClaim(admission)
    _at_end(request, claim.release)
    return await _read(request, admission, claim, forwarded=False)


async def _read(
    request: Request, admission: Admission, claim: BodyClaim, forwarded: bool
) -> bytearray:
    for name, value in request.scope["headers"]:
        if name == b"content-encoding" and (encoding := value.decode("latin-1")) != "identity":
            message = f"engines cannot read a body with Content-Encoding {encoding!r:.40}"
            raise ProxyError(415, message)
    declared = request.content_length or 0
    admission.check_size(declared, more=declared)
    upload = Upload.of(request)
    upload.keep()
    # Growing one buffer spreads the copying out, where a join would stop every stream for it.
    body, marks = bytearray(), ItemCount(forwarded)
    try:
        async with asyncio.timeout(None if upload.is_complete else admission.request_timeout):
            async for part in upload:
                # Bytes count as they come, so a client cannot take the budget by promising them.
                claim.grow(len(part))
                body += part
                marks.check(body)
    except TimeoutError:
        message = f"the request body did not arrive in {admission.request_timeout:g} s"
        raise ProxyError(408, message) from None
    except ProxyError:
        claim.release()
        raise
    return body


def client_host(request: Request) -> str:
    """Return the connection's peer. Headers are ignored, because a client can forge them."""
    client = request.scope.get("client")
    return client[0].removeprefix("::ffff:") if client else ""


def _at_end(request: Request, callback: Callable[[], None]) -> None:
    """Call this when the request has ended, however it ends."""
    request.scope["state"][_AT_END_KEY].append(callback)
