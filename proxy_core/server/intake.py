"""Admitting, reading and running a request to an API route, whichever way it came in."""

import asyncio
from collections.abc import Awaitable, Callable

from proxy_core.api import ROUTES
from proxy_core.api.route import Route
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.exchange.exchanges import Exchanges, Ticket
from proxy_core.exchange.holdings import go_on_with
from proxy_core.exchange.public_errors import public_error
from proxy_core.http.body import RequestBody
from proxy_core.http.messages import Reply
from proxy_core.server.acceptor import Acceptor
from proxy_core.server.bodies import Upload, read_upload, refusal
from proxy_core.server.callers import Caller
from proxy_core.server.connection import ClientConnection
from proxy_core.server.delayed_answers import DelayedAnswers
from proxy_core.server.descriptors import OutOfDescriptors
from proxy_core.server.operators import Operators
from proxy_core.server.sinks import HttpSink, Responder
from proxy_core.server.turnstile import Turnstile
from proxy_core.server.web_pages import WebPages

# Given an exchange and its client's host, this returns the exchange to run, or raises to refuse it.
Vet = Callable[[Exchange, str], Awaitable[Exchange]]

_MOST_HEADERS = 256
# A DP proxy must take whatever a front door has taken, with the headers that it then added.
_MOST_FORWARDED_HEADERS = _MOST_HEADERS + 16


class Intake:
    """The short cut and Quart's API routes both end here."""

    def __init__(
        self, exchanges: Exchanges, web_pages: WebPages, operators: Operators, vet: Vet | None
    ) -> None:
        self._exchanges, self._operators, self._vet = exchanges, operators, vet
        self.web_pages, self.standings = web_pages, exchanges.admission.standings
        self.delayed_answers = DelayedAnswers(exchanges)
        self._turnstile = Turnstile()
        self._forwarded = exchanges.behind_front_door
        self.routes = {
            path: route for path, route in ROUTES.items() if route.is_public or self._forwarded
        }

    def keep_pages_out(self, caller: Caller) -> Reply | None:
        """Return the refusal, if a web page may have made this request. It suits any route."""
        if self._exchanges.admission.needs_key:
            return None
        try:
            self.web_pages.check(caller)
        except ProxyError as error:
            if not self._operators.has_viewers_key(caller.headers):
                return refusal(caller, error)
        return None

    async def serve(
        self,
        route: Route,
        caller: Caller,
        upload: Upload,
        responder: Responder,
        client: ClientConnection,
        acceptor: Acceptor,
    ) -> Reply | None:
        """Answer through the responder, or else return a reply for the caller to delay and send."""
        ticket, holder, has_descriptors = None, None, False
        if b"x-forwarded-for" in caller.by_name and not self._forwarded:
            self._exchanges.admission.note_balancer()
        try:
            try:
                ticket = self._exchanges.admit(caller.headers)
                if (holder := ticket.holder) and not isinstance(upload, bytes):
                    self.delayed_answers.check_body(holder.standing, caller, client)
                most = _MOST_FORWARDED_HEADERS if self._forwarded else _MOST_HEADERS
                if len(caller.headers) > most:
                    raise ProxyError(431, f"the request is over the limit of {most} headers")
                acceptor.admit(client, caller.http_version == "2", holder)
                has_descriptors = True
                body = await self._read(caller, upload, ticket)
                await acceptor.until_room()
                target = route.path.encode() + (b"?" + caller.query if caller.query else b"")
                exchange = Exchange.of(
                    route, target, caller.headers, body, self._forwarded, ticket.key
                )
                if self._vet:
                    exchange = await self._vet(exchange, caller.host)
            except ProxyError as error:
                return self._refuse(route, caller, error)
            sink = HttpSink(exchange, responder, client.write_batch, holder)
            await self._exchanges.run(exchange, sink)
            if holder and sink.unsent and sink.unsent.head.status >= 400:
                self.delayed_answers.note_refused_body(holder.standing, caller, body.size)
            return sink.unsent
        except asyncio.CancelledError:
            return self._refuse(route, caller, go_on_with(holder.refusal if holder else None))
        finally:
            if has_descriptors:
                acceptor.release(client)
            if ticket:
                ticket.close()

    async def _read(self, caller: Caller, upload: Upload, ticket: Ticket) -> RequestBody:
        memory, holder = ticket.memory, ticket.holder
        data = await read_upload(caller, upload, self._exchanges.admission, memory, self._forwarded)
        if holder and not self._turnstile.admits(holder.standing, len(data)):
            await self._turnstile.wait(holder.standing, len(data))
        body = RequestBody.parse(data, self._forwarded)
        # Text can be longer in UTF-8 than it was in UTF-16.
        if (growth := body.size - len(data)) > 0:
            memory.grow(growth)
        return body

    def _refuse(self, route: Route, caller: Caller, error: ProxyError) -> Reply:
        self._exchanges.observer.count(route, error.status)
        key = self._exchanges.admission.find_key(caller.headers)
        closes = self._exchanges.draining or isinstance(error, OutOfDescriptors)
        return refusal(caller, public_error(error), closes, key)
