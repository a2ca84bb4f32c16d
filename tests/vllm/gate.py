"""A relay in front of a real decoder, which stops a stream at the event that the test chooses."""

import asyncio
import contextlib
import json
import uuid

import aiohttp
from aiohttp import web

from lockstep_cli.local_cluster import LOOPBACK, free_port

_STOP_AFTER = "x-stop-after"


def stopped_after(events):
    """The header that makes the gate stop a request's first stream. Engines ignore it."""
    return {_STOP_AFTER: f"{events} {uuid.uuid4()}"}


class Gate:
    """Passes everything on. A stream that it has stopped is cut once `may_cut` is set."""

    def __init__(self, session, engine):
        self.may_cut = asyncio.Event()
        self.stopped = 0
        self._seen = set()
        self.address = f"{LOOPBACK}:{(port := free_port())}"
        self._session, self._engine, self._port = session, engine, port

    async def __aenter__(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._relay)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, self._port).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _relay(self, request):
        body, response = await request.read(), web.StreamResponse()
        headers = {k: v for k, v in request.headers.items() if k.lower().startswith(("x-", "con"))}
        url, left = self._engine.url + request.path_qs, self._events_to_pass(request, body)
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):
            async with self._session.request(
                request.method, url, data=body, headers=headers
            ) as reply:
                response.set_status(reply.status)
                response.content_type = reply.content_type
                await response.prepare(request)
                while left and (part := await reply.content.readuntil(b"\n\n")):
                    await response.write(part)
                    left -= 1
                if left:
                    return response
                self.stopped += 1
                await self.may_cut.wait()
        if request.transport:
            request.transport.close()
        return response

    def _events_to_pass(self, request, body):
        order = request.headers.get(_STOP_AFTER)
        if not order or order in self._seen or request.path.endswith("/render"):
            return -1
        if not json.loads(body).get("stream"):
            return -1
        self._seen.add(order)
        return int(order.split()[0])
