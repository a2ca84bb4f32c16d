"""Carrying messages through a door's supervisor, which alone talks to the store.

Siblings get a snapshot when the store has published it, so that they have the same order as all
other workers. Without a store, or while it is out of reach, they get it at once.
"""

import contextlib
import socket
from collections import deque
from dataclasses import dataclass

from msgspec import Struct, structs

from pd_proxy.doors.carrier import Carrier, Hearer, Kept, Post
from pd_proxy.doors.channel import Channel
from pd_proxy.doors.messages import EVERYONE, End, Envelope, Signer, Snapshot, Unreadable
from registry import clock

# A worker that is further behind skips messages, and later starts again from the kept snapshots.
_MOST_UNSENT_BYTES = 2**23


class _Connect(Struct, tag=0, array_like=True):
    kept: list[Kept]


class _Disconnect(Struct, tag=1, array_like=True):
    why: str


_Down = bytes | _Connect | _Disconnect
_Up = Post | str  # or the id of a worker whose snapshot is to be deleted


@dataclass(eq=False, slots=True)
class _Spoke:
    channel: Channel[_Up]
    worker_id: str = ""
    is_behind: bool = False


class Hub:
    """The supervisor's end. With a store, keep `store.run(hub)` running."""

    def __init__(self, door_id: str, signer: Signer, store: Carrier | None) -> None:
        self._door_id, self._signer, self._store = door_id, signer, store
        self._spokes: list[_Spoke] = []
        self._kept: dict[str, tuple[int, bytes, float]] = {}  # with its number, and when it came
        self._has_been_connected = store is None
        # Our workers' snapshots that the store has yet to publish, and the letters behind those.
        self._held: deque[tuple[Post, _Spoke]] = deque()
        self._outage: tuple[str, float] | None = None  # its cause, and its start

    async def serve(self, sock: socket.socket) -> None:
        """Carry one worker's messages until it ends."""
        self._spokes.append(spoke := _Spoke(await Channel.over(sock, _Up)))
        try:
            self._bring_up_to_date(spoke)
            async for message in spoke.channel:
                if isinstance(message, str):
                    self._delete(message)
                else:
                    spoke.worker_id = message.kept_as or spoke.worker_id
                    self._relay(message, spoke)
        finally:
            self._spokes.remove(spoke)
            spoke.channel.close()
        self._announce_death(spoke)

    def connect(self, kept: list[Kept]) -> None:
        now = clock.now()
        for message, age in kept:
            with contextlib.suppress(Unreadable):
                self._keep(self._signer.open(message), message, now - age)
        self._has_been_connected, self._outage = True, None
        for spoke in self._spokes:
            self._send(spoke, _Connect(kept))

    def receive(self, message: bytes) -> None:
        if self._held and message == self._held[0][0].message:
            self._deliver(*self._held.popleft())
            while self._held and not self._held[0][0].kept_as:
                self._deliver(*self._held.popleft())
            return
        to = EVERYONE
        # The workers count what is unreadable.
        with contextlib.suppress(Unreadable):
            envelope = self._signer.open(message)
            if envelope.sender.startswith(self._door_id):
                return
            to = envelope.to
            self._keep(envelope, message, clock.now())
        for spoke in self._spokes:
            if spoke.worker_id.startswith(to):
                self._send(spoke, message)

    def disconnect(self, why: str) -> None:
        self._outage = why, self._outage[1] if self._outage else clock.now()
        for spoke in self._spokes:
            self._send(spoke, _Disconnect(why))
        while self._held:
            self._deliver(*self._held.popleft())

    def _relay(self, post: Post, sender: _Spoke) -> None:
        if post.kept_as:
            self._keep(self._signer.open(post.message), post.message, clock.now())
        store = None if self._outage else self._store
        if store and not post.to.startswith(self._door_id):
            store.post(post)
        if store and (post.kept_as or self._held):
            self._held.append((post, sender))
        else:
            self._deliver(post, sender)

    def _deliver(self, post: Post, sender: _Spoke) -> None:
        for spoke in self._spokes:
            if post.kept_as or (spoke is not sender and spoke.worker_id.startswith(post.to)):
                self._send(spoke, post.message)

    def _announce_death(self, spoke: _Spoke) -> None:
        if kept := self._kept.get(spoke.worker_id):
            last = self._signer.open(kept[1])
            if isinstance(last.content, Snapshot) and not last.content.end:
                content = structs.replace(last.content, end=End.DIED)
                message = self._signer.sign(
                    Envelope(last.sender, last.number + 1, EVERYONE, content)
                )
                self._relay(Post(message, EVERYONE, last.sender), spoke)

    def _keep(self, envelope: Envelope, message: bytes, at: float) -> None:
        is_newer = envelope.number > self._kept.get(envelope.sender, (0,))[0]
        if is_newer and isinstance(envelope.content, Snapshot):
            self._kept[envelope.sender] = envelope.number, message, at

    def _delete(self, worker_id: str) -> None:
        self._kept.pop(worker_id, None)
        if self._store:
            self._store.delete(worker_id)

    def _bring_up_to_date(self, spoke: _Spoke) -> None:
        if self._has_been_connected:
            # No one has been silent in the time in which we could not hear them.
            until = self._outage[1] if self._outage else clock.now()
            kept = [Kept(message, max(0, until - at)) for _, message, at in self._kept.values()]
            spoke.channel.send(_Connect(kept))
        if self._outage:
            spoke.channel.send(_Disconnect(self._outage[0]))

    def _send(self, spoke: _Spoke, message: _Down) -> None:
        if spoke.channel.unsent_bytes > _MOST_UNSENT_BYTES:
            spoke.is_behind = True
        elif spoke.is_behind:
            spoke.is_behind = False
            self._bring_up_to_date(spoke)
        else:
            spoke.channel.send(message)


class ToHub:
    """A worker's end."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._channel: Channel[_Down] | None = None

    async def run(self, hearer: Hearer) -> None:
        with contextlib.closing(await Channel.over(self._socket, _Down)) as self._channel:
            async for message in self._channel:
                if isinstance(message, bytes):
                    hearer.receive(message)
                elif isinstance(message, _Connect):
                    hearer.connect(message.kept)
                else:
                    hearer.disconnect(message.why)
        hearer.disconnect("this worker's supervisor has gone")

    def post(self, post: Post) -> None:
        if self._channel:
            self._channel.send(post)

    def delete(self, worker_id: str) -> None:
        if self._channel:
            self._channel.send(worker_id)

    async def flush(self) -> None:
        """Closing the channel sends what is left."""
