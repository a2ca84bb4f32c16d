"""The URLs at which decoders call back, one for each request.

A callback carries no key, and makes a prefiller send KV to the host that it names. So the URL
is a secret that only the decoder is told, and it works once. A callback that reaches another
worker is passed on to the one that waits for it.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

from msgspec import msgpack
from quart import Quart, request

from pd_proxy.doors.cipher import decrypt, encrypt
from pd_proxy.doors.doors import Doors
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Call
from pd_proxy.doors.touch import Touch
from pd_proxy.side_channels.callback_secrets import CallbackSecrets
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.lifecycle import Epoch
from proxy_core.errors import ProxyError, describe
from proxy_core.exchange.admission import Admission
from proxy_core.http.body import RequestBody
from proxy_core.server.quart_app import read_body
from proxy_core.tasks import spawn
from registry import clock
from registry.address import Address, local_host_towards

_PATH = "/v1/metaserver/"
_NOT_AWAITED = "no request waits for this callback"
# It has the secret and the body, encrypted. The answer is whether a request was waiting.
_CALLBACK = Call("callback", bytes, bool)
_LARGEST_PASSED_ON = 2**20
_MOST_REMEMBERED = 4096


class Callbacks:
    """Hands out callback URLs, and passes what is posted to one to the request that waits."""

    _relay: "_Relay | None" = None

    def __init__(self, bound: Address, advertised: Address | None) -> None:
        self._bound, self._advertised = bound, advertised
        self._hosts: WeakKeyDictionary[Epoch, str] = WeakKeyDictionary()
        self._expected: dict[str, asyncio.Future[bytes]] = {}

    def __len__(self) -> int:
        return len(self._expected)

    def share(self, doors: Doors) -> None:
        self._relay = _Relay(doors, self._take)

    async def address_for(self, decoder: Endpoint) -> Address:
        own, epoch = self._advertised or self._bound, decoder.lifecycle.epoch
        if self._relay and self._relay.must_bypass_balancer(clock.now()):
            own = self._bound
        if not own.is_wildcard:
            return own
        if epoch not in self._hosts:
            try:
                host = await asyncio.to_thread(local_host_towards, decoder.address)
            except OSError as error:
                cause = f"cannot tell which of our addresses reaches {decoder.label}"
                raise ProxyError(502, f"{cause}: {describe(error)}; set --advertise") from None
            self._hosts[epoch] = host
        return Address(self._hosts[epoch], own.port, own.tls)

    @contextlib.contextmanager
    def expect(self, address: Address) -> Iterator[tuple[str, asyncio.Future[bytes]]]:
        """Yield a new URL, and a future for the first body that is posted to it."""
        secret = self._relay.secrets.new() if self._relay else secrets.token_hex(16)
        called = self._expected[secret] = asyncio.get_running_loop().create_future()
        try:
            yield address.url + _PATH + secret, called
        finally:
            del self._expected[secret]

    def add_route(self, app: Quart, admission: Admission) -> None:
        @app.post(_PATH + "<secret>")
        async def metaserver(secret: str) -> dict[str, str]:
            relay = None if secret in self._expected else self._relay
            if not (secret in self._expected or (relay and relay.may_be_awaited(secret))):
                raise ProxyError(404, _NOT_AWAITED)
            body = bytes(RequestBody.parse(await read_body(request, admission)).data)
            if relay:
                await relay.pass_on(secret, body)
            else:
                self._take(secret, body)
            # We answer before the prefill, since a decoder has only 32 threads to call from.
            return {"status": "ok"}

    def _take(self, secret: str, body: bytes) -> bool:
        if (called := self._expected.get(secret)) and not called.done():
            called.set_result(body)
        return called is not None


class _Relay:
    """Carries callbacks between workers. Between siblings, that needs no store."""

    def __init__(self, doors: Doors, take: Callable[[str, bytes], bool]) -> None:
        self.secrets = CallbackSecrets(doors.secret("callbacks"), doors.me.id)
        self._doors, self._take, self._key = doors, take, doors.secret("relayed callbacks")
        self._passed_on: dict[str, None] = {}
        self._is_behind_balancer = False
        doors.answer(_CALLBACK, self._answer)

    def must_bypass_balancer(self, now: float) -> bool:
        """Say whether a callback might reach a door that cannot pass it on to us."""
        return self._is_behind_balancer and self._doors.touch(now) is not Touch.CURRENT

    def may_be_awaited(self, secret: str) -> bool:
        return self._doors.view.live(self.secrets.owner_of(secret)) is not None

    async def pass_on(self, secret: str, body: bytes) -> None:
        """Each secret is passed on once, so that not even a real one can flood the store."""
        if len(body) > _LARGEST_PASSED_ON:
            raise ProxyError(413, f"a callback may have {_LARGEST_PASSED_ON} bytes")
        if secret in self._passed_on:
            return
        self._passed_on[secret] = None
        if len(self._passed_on) > _MOST_REMEMBERED:
            del self._passed_on[next(iter(self._passed_on))]
        question = encrypt(self._key, msgpack.encode((secret, body)))
        owner = self.secrets.owner_of(secret)
        # The decoder may hang up, and call again.
        answers = await asyncio.shield(spawn(self._doors.ask(_CALLBACK, question, to=owner)))
        if not answers.by_worker:
            self._passed_on.pop(secret, None)
            raise ProxyError(503, "the front door that waits for this callback is out of reach")
        if not any(answers.by_worker.values()):
            raise ProxyError(404, _NOT_AWAITED)

    async def _answer(self, worker: Worker, question: bytes) -> bool:
        self._is_behind_balancer |= worker.door_id != self._doors.me.door_id
        return self._take(*msgpack.decode(decrypt(self._key, question)))
