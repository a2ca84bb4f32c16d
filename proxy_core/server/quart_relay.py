"""An API route as Quart serves it: over HTTP/2 and HTTP/1.0, and to any request that is not plain.

An exchange pushes its reply, and Quart pulls a response. So the exchange runs in a task of its own,
which ends when Quart is done with the request.
"""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator
from typing import cast

from quart import Response, request

from proxy_core.api.route import Route
from proxy_core.http.events import unframed
from proxy_core.http.messages import Headers
from proxy_core.relay.leg import Source
from proxy_core.server.hypercorn_bridge import Wire
from proxy_core.server.intake import Intake
from proxy_core.server.quart_app import as_response, as_text, caller_of, upload_of

log = logging.getLogger(__name__)

_BACKLOG_BYTES = 64 * 1024


async def relay(intake: Intake, route: Route) -> Response:
    caller, upload, wire = caller_of(request), upload_of(request), Wire.of(request.scope)
    responder = _Responder(wire)

    async def serve() -> None:
        try:
            refusal = await intake.serve(
                route, caller, upload, responder, wire.client, wire.acceptor
            )
            if refusal:
                responder.respond(as_response(refusal, upload))
        except asyncio.CancelledError:
            pass  # the error goes no further, since its traceback refers to the prompt
        except Exception:
            log.exception("bug while serving a request")
            wire.client.close()
        finally:
            responder.close()

    # With Quart's context, each connection to an engine would keep its first request in memory.
    task = asyncio.create_task(serve(), context=contextvars.Context())
    cast(asyncio.Task[None], asyncio.current_task()).add_done_callback(lambda _: task.cancel())
    return await responder.response


class _Relayed(Response):
    """Has no content type but the engine's."""

    default_mimetype = None  # type: ignore[assignment]


class _Responder:
    """Turns a reply into a response. Its body has only the events that could not go out at once."""

    def __init__(self, wire: Wire) -> None:
        self.response: asyncio.Future[Response] = asyncio.Future()
        self._write_now, self._batch = wire.write_now, wire.client.write_batch
        self._source: Source | None = None
        self._backlog = bytearray()
        self._changed = asyncio.Event()
        self._is_caught_up = self._is_finished = False

    def respond(self, response: Response) -> None:
        if not self.response.cancelled():
            self.response.set_result(response)

    async def send(self, status: int, headers: Headers, body: bytes) -> None:
        self.respond(_Relayed(body, status, as_text(headers)))
        await self.finish()

    def begin(self, status: int, headers: Headers, source: Source) -> None:
        self._source = source
        self.respond(_Relayed(self._body(), status, as_text(headers)))

    def write(self, events: bytes) -> None:
        # The lane's tokens wait in the batch, and these must not overtake them.
        if events:
            self._batch.add_all([self._pass_on], [events])

    def write_chunk(self, chunk: bytes) -> None:
        if event := unframed(chunk):
            self._pass_on(event)

    async def finish(self) -> None:
        self._batch.flush()
        self._is_finished = True
        self._changed.set()
        # The request counts as open until Quart has sent the last byte, which cancels this wait.
        await asyncio.Future()

    def close(self) -> None:
        self._source = None

    def _pass_on(self, events: bytes) -> None:
        if self._is_caught_up and self._write_now(events):
            return
        self._is_caught_up = False
        self._backlog += events
        self._changed.set()
        if len(self._backlog) > _BACKLOG_BYTES and self._source:
            self._source.pause_reading()

    async def _body(self) -> AsyncIterator[bytes]:
        while self._backlog or not self._is_finished:
            if events := bytes(self._backlog):
                self._backlog.clear()
                if len(events) > _BACKLOG_BYTES and self._source:
                    self._source.resume_reading()
                yield events
            else:
                self._is_caught_up = True
                self._changed.clear()
                await self._changed.wait()
