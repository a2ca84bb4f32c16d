"""Small requests to engines and their side channels: probes, listings and control routes."""

from collections.abc import Mapping
from typing import NamedTuple

import aiohttp

from proxy_core.errors import describe
from proxy_core.relay.http_client import IDLE_LIMIT, tls_client_context
from registry.address import Address

_MAX_ANSWER_BYTES = 2**22


class Answer(NamedTuple):
    """A whole reply to a small request."""

    status: int
    body: bytes
    headers: Mapping[str, str]


class Unreachable(OSError):
    """No connection could be made."""


class Asker:
    """An HTTP client that sends the engines' key, and bounds each answer in time and size."""

    def __init__(self, timeout: float, api_key: str) -> None:
        self._timeout = timeout
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_LIMIT),
        )
        self._api_key = api_key

    def set_api_key(self, api_key: str) -> None:
        self._api_key = api_key

    async def get(self, address: Address, path: str) -> Answer:
        """Raises OSError with the reason, as `post` does."""
        return await self._ask("GET", address, path, None, "", self._timeout, {})

    async def post(
        self,
        address: Address,
        path: str,
        body: bytes | None,
        timeout: float,
        key: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> Answer:
        """It sends the engines' key, unless `key` gives another."""
        return await self._ask("POST", address, path, body, key, timeout, headers or {})

    async def close(self) -> None:
        await self._session.close()

    async def _ask(
        self,
        method: str,
        address: Address,
        path: str,
        body: bytes | None,
        key: str,
        timeout: float,
        headers: Mapping[str, str],
    ) -> Answer:
        answer, key = bytearray(), key or self._api_key
        try:
            async with self._session.request(
                method,
                address.url + path,
                data=body,
                headers={**headers, "authorization": f"Bearer {key}"} if key else headers,
                timeout=aiohttp.ClientTimeout(timeout),
                allow_redirects=False,
                # A probe must trust the same certificates as a request.
                ssl=tls_client_context() if address.tls else True,
            ) as response:
                async for part in response.content.iter_any():
                    answer += part
                    if len(answer) > _MAX_ANSWER_BYTES:
                        raise OSError(f"its answer to {path} is over {_MAX_ANSWER_BYTES} bytes")
        except TimeoutError:
            raise TimeoutError(f"no answer within {timeout:g} s") from None
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(describe(error.os_error)) from error.os_error
        except aiohttp.ClientError as error:
            raise OSError(describe(error)) from None
        return Answer(response.status, bytes(answer), response.headers)
