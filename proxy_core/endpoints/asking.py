"""Small requests to engines and their side channels: probes, listings and control routes."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

import aiohttp

from proxy_core.endpoints.rhythm import Rhythm
from proxy_core.errors import describe
from proxy_core.http.messages import PROXY, REFUSED
from proxy_core.relay import http_client
from registry import clock
from registry.address import Address
from registry.counter import ThrottledCounter
from registry.hosts import Trust
from registry.names import ip_of

log = logging.getLogger(__name__)

_MAX_ANSWER_BYTES = 2**22
_CONNECT_TRIES = 3
_SUPERVISORS_SLACK = 1.0
_FROM_A_PROXY = {PROXY.decode(): "1"}


class Answer(NamedTuple):
    """A whole reply to a small request."""

    status: int
    body: bytes
    headers: Mapping[str, str]

    @property
    def refusal(self) -> str:
        """Why a DP proxy would refuse our hand-offs, if its answer says so."""
        if self.status != 403 or not (us := ip_of(self.headers.get(REFUSED.decode(), ""))):
            return ""
        return f"it takes no hand-offs from this host; start it with --allow-network {us}"


class Unreachable(OSError):
    """No connection could be made."""


class Request(NamedTuple):
    method: str
    address: Address
    path: str
    timeout: float
    body: bytes | None
    headers: Mapping[str, str]


# An answer with the time at which it was asked for, or why there is none.
Outcome = tuple[Answer, float] | OSError
# It has the request sent once for several processes, at the given time or later. It may decline.
ShareProbe = Callable[[Request, float], Awaitable[Outcome | None]]


def new_session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(
        limit=0, keepalive_timeout=http_client.IDLE_LIMIT, socket_factory=_new_socket
    )
    timeout = aiohttp.ClientTimeout(sock_connect=http_client.CONNECT_TIMEOUT)
    return aiohttp.ClientSession(connector=connector, timeout=timeout)


def _new_socket(info: aiohttp.AddrInfoType) -> socket.socket:
    # A pause may take an hour, so its own time limit says nothing of a host that has gone.
    http_client.notice_silent_engine(sock := socket.socket(*info[:3]))
    return sock


async def send(session: aiohttp.ClientSession, request: Request) -> Answer:
    """Bound the answer in time and size. Raises OSError with the reason."""
    try:
        async with asyncio.timeout(request.timeout):
            for _ in range(_CONNECT_TRIES):
                # Nothing was sent, and a connection from another port may take a path that works.
                with contextlib.suppress(aiohttp.ConnectionTimeoutError):
                    return await _send_once(session, request)
    except TimeoutError:
        raise TimeoutError(f"no answer within {request.timeout:g} s") from None
    except aiohttp.ClientConnectorError as error:
        raise Unreachable(describe(error.os_error)) from error.os_error
    except aiohttp.ClientError as error:
        raise OSError(describe(error)) from None
    waited = _CONNECT_TRIES * http_client.CONNECT_TIMEOUT
    raise Unreachable(f"it did not accept a connection within {waited:g} s")


async def _send_once(session: aiohttp.ClientSession, request: Request) -> Answer:
    address, answer = request.address, bytearray()
    async with session.request(
        request.method,
        address.url + request.path,
        data=request.body,
        headers=request.headers,
        allow_redirects=False,
        # A probe must trust the same certificates as a request.
        ssl=http_client.tls_client_context() if address.tls else True,
    ) as response:
        async for part in response.content.iter_any():
            answer += part
            if len(answer) > _MAX_ANSWER_BYTES:
                raise OSError(f"its answer to {request.path} is over {_MAX_ANSWER_BYTES} bytes")
    return Answer(response.status, bytes(answer), response.headers)


class Asker:
    """An HTTP client that keeps the engines' key. Its requests raise OSError with the reason."""

    def __init__(self, timeout: float, api_key: str, share: ShareProbe | None = None) -> None:
        self.rhythm = Rhythm(is_shared=share is not None)
        self._timeout, self._share = timeout, share
        self._session = new_session()
        self._trust_in: Callable[[Address], Trust] = lambda _: Trust.NONE
        self._withheld = ThrottledCounter(log, "key")
        self.set_api_key(api_key)

    def set_api_key(self, api_key: str, is_given: bool = False) -> None:
        """A key that was not given to us, but found in $OPENAI_API_KEY, goes to fewer engines."""
        self._api_key = api_key
        self._least_trust = Trust.ALLOWED if is_given else Trust.OURS

    def follow_trust(self, trust_in: Callable[[Address], Trust]) -> None:
        """Until this is called, no engine gets the key."""
        self._trust_in = trust_in

    def may_have_key(self, address: Address) -> bool:
        """This applies to legs and idle requests too."""
        return self._trust_in(address) >= self._least_trust

    async def get(self, address: Address, path: str) -> Answer:
        return await self.ask("GET", address, path, self._timeout, headers=_FROM_A_PROXY)

    async def probe(self, address: Address, path: str, since: float) -> tuple[Answer, float]:
        """Like `get`, but a sibling's request will do if it began at `since` or later.

        Also return when the request began.
        """
        request = Request("GET", address, path, self._timeout, None, _FROM_A_PROXY)
        return await self.ask_with_siblings(request, since)

    async def ask_with_siblings(self, request: Request, since: float) -> tuple[Answer, float]:
        request, outcome = self._with_key(request), None
        if self._share:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(request.timeout + _SUPERVISORS_SLACK):
                    outcome = await self._share(request, since)
        if isinstance(outcome, OSError):
            raise outcome
        if not outcome:
            asked_at = clock.now()
            outcome = await send(self._session, request), asked_at
        self._note_answer(request, outcome[0])
        return outcome

    async def close(self) -> None:
        await self._session.close()

    async def ask(
        self,
        method: str,
        address: Address,
        path: str,
        timeout: float,
        body: bytes | None = None,
        key: str = "",
        headers: Mapping[str, str] = {},
    ) -> Answer:
        """It sends the engines' key, unless `key` gives another."""
        request = self._with_key(Request(method, address, path, timeout, body, headers), key)
        self._note_answer(request, answer := await send(self._session, request))
        return answer

    def _with_key(self, request: Request, key: str = "") -> Request:
        if not key and self.may_have_key(request.address):
            key = self._api_key
        headers = {**request.headers, "authorization": f"Bearer {key}"}
        return request._replace(headers=headers) if key else request

    def _note_answer(self, request: Request, answer: Answer) -> None:
        if answer.status == 401 and self._api_key and "authorization" not in request.headers:
            self._withheld.add(
                "key",
                f"{request.address} wants a key, but ours is only for engines that we trust: name "
                "it, have it register with the --cluster-key, or give both --allow-network and "
                "--engine-api-key",
            )
