"""The URLs at which decoders call back, one for each request.

A callback carries no key, and makes a prefiller send KV to the host that it names. So the URL
is a secret that only the decoder is told, and it works once.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from quart import Quart, request

from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.lifecycle import Epoch
from proxy_core.errors import ProxyError, describe
from proxy_core.exchange.admission import Admission
from proxy_core.http.body import RequestBody
from proxy_core.server.quart_app import read_body
from registry.address import Address, local_host_towards

_PATH = "/v1/metaserver/"


class Callbacks:
    """Hands out callback URLs, and passes what is posted to one to the request that waits."""

    def __init__(self, own_address: Address) -> None:
        self._own_address = own_address
        self._addresses: WeakKeyDictionary[Epoch, Address] = WeakKeyDictionary()
        self._expected: dict[str, asyncio.Future[bytes]] = {}

    def __len__(self) -> int:
        return len(self._expected)

    async def address_for(self, decoder: Endpoint) -> Address:
        own, epoch = self._own_address, decoder.lifecycle.epoch
        if not own.is_wildcard:
            return own
        if epoch not in self._addresses:
            try:
                host = await asyncio.to_thread(local_host_towards, decoder.address)
            except OSError as error:
                cause = f"cannot tell which of our addresses reaches {decoder.label}"
                raise ProxyError(502, f"{cause}: {describe(error)}; set --advertise") from None
            self._addresses[epoch] = Address(host, own.port, own.tls)
        return self._addresses[epoch]

    @contextlib.contextmanager
    def expect(self, address: Address) -> Iterator[tuple[str, asyncio.Future[bytes]]]:
        """Yield a new URL, and a future for the first body that is posted to it."""
        secret = secrets.token_hex(16)
        called = self._expected[secret] = asyncio.get_running_loop().create_future()
        try:
            yield address.url + _PATH + secret, called
        finally:
            del self._expected[secret]

    def add_route(self, app: Quart, admission: Admission) -> None:
        @app.post(_PATH + "<secret>")
        async def metaserver(secret: str) -> dict[str, str]:
            if (called := self._expected.get(secret)) is None:
                raise ProxyError(404, "no request waits for this callback")
            body = RequestBody.parse(await read_body(request, admission))
            if not called.done():
                called.set_result(bytes(body.data))
            # We answer before the prefill, since a decoder has only 32 threads to call from.
            return {"status": "ok"}
