"""Carrying messages through Valkey or Redis. It needs only the commands of Redis 6.

The server's publishing gives the one order. It holds two kinds of key, under a name that follows
from the cluster key: a hash with each worker's latest snapshot, and for each worker an empty string
whose time to live shows that snapshot's age. Every write is safe to repeat.
"""

import asyncio
import contextlib
import logging
import re
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pd_proxy.doors.carrier import Hearer, Kept, Post
from pd_proxy.doors.messages import EVERYONE, Signer, door_id_in
from pd_proxy.doors.touch import ALL_RETURN_WITHIN
from pd_proxy.doors.view import NAMED_FOR
from proxy_core.errors import StartupError

if TYPE_CHECKING:
    from valkey.asyncio import Valkey
    from valkey.asyncio.client import PubSub

log = logging.getLogger(__name__)

_TIMEOUT = 2.0
_RETRY_AFTER = 0.2
# A store that has just been emptied lacks live workers' snapshots so long.
_SETTLING = 1.0
_WITH_TLS = "valkeys", "rediss"
_LIFE_MS = round(NAMED_FOR * 1000)


def public_name(url: str) -> str:
    """Leave out the password, which may also be in the query."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _check_what_follows_the_host(url: str) -> None:
    if (parts := urlsplit(url)).scheme == "unix":
        return
    # A bare / ? or # ends a password early, and the rest would be shown in the store's name.
    if "@" in parts.path + parts.query + parts.fragment:
        raise ValueError
    # The client would silently use database 0.
    if not re.fullmatch(r"/?[0-9]*/?", parts.path):
        raise StartupError("--shared-state: the database after the host must be a number, as in /2")


class Store:
    """One front door's connection, which is made again for as long as it fails."""

    def __init__(self, url: str, signer: Signer, door_id: str) -> None:
        try:
            import valkey.asyncio
        except ImportError:
            why = "--shared-state needs the package valkey: install the extra of that name"
            raise StartupError(why) from None
        self._errors = valkey.ValkeyError, OSError
        try:
            _check_what_follows_the_host(url)
            self._client: Valkey = valkey.asyncio.Valkey.from_url(url)
            pool = self._client.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # only this checks the URL's options
        except TypeError as error:
            raise StartupError(f"--shared-state: an option is unknown: {error}") from None
        except ValueError:
            # Its own words would quote a password that has been taken for the port.
            why = "the port or an option is wrong; write a password's @ : / ? # as %40 and so on"
            raise StartupError(f"--shared-state: {why}") from None
        self._name, self._door_id = public_name(url), door_id
        options = pool.connection_kwargs
        # We have our own. The client's can swallow a cancellation, before Python 3.12.
        options["socket_timeout"] = None
        options["lib_name"] = options["lib_version"] = None  # an ACL would have to allow them
        # Channels know no databases. They do not depend on the key, so that a wrong one is noticed.
        self._channel = f"lockstep:{options.get('db', 0)}:"
        self._key = f"lockstep:{signer.secret('store').hex()[:12]}"
        self._posts: list[Post] = []
        self._deletions: list[str] = []
        self._has_work, self._is_idle = asyncio.Event(), asyncio.Event()
        self._is_connected = self._has_been_connected = False

    def post(self, post: Post) -> None:
        if self._is_connected:
            self._posts.append(post)
            self._is_idle.clear()
            self._has_work.set()

    def delete(self, worker_id: str) -> None:
        if self._is_connected:
            self._deletions.append(worker_id)

    async def flush(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_idle.wait(), _TIMEOUT if self._is_connected else 0)

    async def run(self, hearer: Hearer) -> None:
        is_known = False  # that the store is out of reach
        while True:
            try:
                await self._serve(hearer)
            except* self._errors as errors:
                why = f"the store is out of reach at {self._name}: {self._cause(errors)}"
                if self._is_connected or not is_known:
                    log.warning("%s", why)
                is_known = True
                hearer.disconnect(why)
            finally:
                self._is_connected, self._posts, self._deletions = False, [], []
                await self._client.connection_pool.disconnect()
            await asyncio.sleep(_RETRY_AFTER)

    async def _serve(self, hearer: Hearer) -> None:
        async with self._client.pubsub() as subscription:
            async with asyncio.timeout(_TIMEOUT):
                await subscription.subscribe(self._channel, self._channel + self._door_id)
                # What is written after this confirmation is sure to reach us.
                await subscription.get_message(timeout=None)
            if not self._has_been_connected:
                await asyncio.sleep(_SETTLING)
            kept = await self._read_kept()
            if not (kept or self._has_been_connected):
                # We are the first door, or else the others have yet to notice that it is back.
                await asyncio.sleep(ALL_RETURN_WITHIN - _SETTLING)
                kept = await self._read_kept()
            log.info("sharing state through %s", self._name)
            self._is_connected = self._has_been_connected = True
            hearer.connect(kept)
            async with asyncio.TaskGroup() as group:
                group.create_task(self._write())
                group.create_task(self._read(subscription, hearer))

    async def _read_kept(self) -> list[Kept]:
        # A replica, or a full server, must fail here, where it has not yet counted as reached.
        pipeline: Any = self._client.pipeline(transaction=False)
        pipeline.set(f"{self._key}:{self._door_id}", b"", px=1).hgetall(self._key)
        async with asyncio.timeout(_TIMEOUT):
            _, records = await pipeline.execute()
            for worker_id in records:
                pipeline.pttl(b"%b:%b" % (self._key.encode(), worker_id))
            lives = await pipeline.execute()
        return [
            Kept(message, (_LIFE_MS - life) / 1000)
            for message, life in zip(records.values(), lives, strict=True)
        ]

    async def _write(self) -> None:
        while True:
            self._has_work.clear()
            pipeline: Any = self._client.pipeline(transaction=False)
            for post in self._posts:
                # Written before it is published, so that whoever subscribes meanwhile gets it.
                if post.kept_as:
                    pipeline.hset(self._key, post.kept_as, post.message)
                    pipeline.set(f"{self._key}:{post.kept_as}", b"", px=_LIFE_MS)
                to = EVERYONE if post.to == EVERYONE else door_id_in(post.to)
                pipeline.publish(self._channel + to, post.message)
            for worker_id in self._deletions:
                pipeline.hdel(self._key, worker_id).delete(f"{self._key}:{worker_id}")
            if not self._posts:
                pipeline.publish(self._channel + self._door_id, b"")  # so that `_read` hears
            self._posts, self._deletions = [], []
            async with asyncio.timeout(_TIMEOUT):
                await pipeline.execute()
            if not self._posts:
                self._is_idle.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TIMEOUT / 2):
                    await self._has_work.wait()

    async def _read(self, subscription: "PubSub", hearer: Hearer) -> None:
        # The subscription's own reader would connect again by itself, and hide what it has missed.
        connection: Any = subscription.connection
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(2 * _TIMEOUT) as silence:
            while True:
                kind, _, message = await connection.read_response(push_request=True)
                if (silence.when() or 0) < loop.time() + 1.5 * _TIMEOUT:
                    silence.reschedule(loop.time() + 2 * _TIMEOUT)
                if kind == b"message" and message:
                    hearer.receive(message)

    def _cause(self, errors: BaseExceptionGroup[Any]) -> str:
        if not isinstance(error := errors.exceptions[0], TimeoutError):
            # The client quotes a command that has failed, with all its bytes.
            return str(error).rpartition("caused error: ")[2].rstrip(".")
        may_lack_tls = urlsplit(self._name).scheme in _WITH_TLS and not self._has_been_connected
        return f"it has not answered in {_TIMEOUT:g} s" + ", and may not use TLS" * may_lack_tls
