"""The PD proxy's end of the link to one DP proxy."""

import asyncio
import functools
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import zmq

from proxy_core.errors import Cause, ProxyError, read_cause
from proxy_core.http.events import unframed
from proxy_core.http.messages import Call, Head
from proxy_core.link import records
from proxy_core.link.outbox import Outbox
from proxy_core.link.window import SendWindow
from proxy_core.relay.lane import ClientLane
from proxy_core.relay.leg import Leg
from registry import sockets
from registry.access import ClusterKey
from registry.address import Address
from registry.dialler import Dialler

log = logging.getLogger(__name__)

_PATIENCE = 5.0


class _LinkLeg(Leg):
    def __init__(
        self,
        peer: str,
        leg_id: int,
        outbox: Outbox,
        lanes: dict[int, ClientLane],
        abort: Callable[[int], None],
    ) -> None:
        super().__init__(peer)
        self.upload = SendWindow(outbox, leg_id)
        self._outbox = outbox
        self._lanes = lanes
        self._owed = 0
        self._id = leg_id
        self._abort_by_id = abort

    def _throttling_changed(self) -> None:
        self.give_credit(0)

    def _lane_changed(self) -> None:
        if isinstance(self.lane, ClientLane) and not (self.has_ended or self.sifts_here):
            self._lanes[self._id] = self.lane
        else:
            self._lanes.pop(self._id, None)

    def give_credit(self, size: int) -> None:
        """While the client is behind, credit is held back, so the DP proxy's window fills."""
        self._owed += size
        if self._owed and not self.is_throttled:
            self._outbox.add(records.Credit(self._id, self._owed))
            self._owed = 0

    def _abort(self) -> None:
        self._abort_by_id(self._id)


@dataclass(eq=False, repr=False)
class LinkClient:
    """Carries legs to one DP proxy.

    When the connection breaks, its legs fail. ZeroMQ would reconnect, but not say what it lost.
    """

    _context: sockets.Context
    _key: ClusterKey | None
    address: Address
    incarnation: str
    _peer: str

    def __post_init__(self) -> None:
        self.ready = False
        self.closed = False
        self._legs: dict[int, _LinkLeg] = {}
        self._lanes: dict[int, ClientLane] = {}  # of the legs that are on the fast path
        self._ids = itertools.count()
        self._retired = False
        new_socket = functools.partial(sockets.lossless_socket, self._context, zmq.DEALER)
        self._dialler = Dialler(
            new_socket, self._key, self.address, self._receive, self._connection_changed
        )
        self._outbox = Outbox(self._dialler.send)
        self._warn_unless_ready_soon()

    async def open(self, call: Call) -> Leg:
        call.check_fresh()
        leg_id = next(self._ids)
        leg = self._legs[leg_id] = _LinkLeg(
            self._peer, leg_id, self._outbox, self._lanes, self._abort
        )
        self._outbox.add(records.Open(leg_id, call.target, call.headers, call.body_size))
        try:
            await leg.upload.send(call.body)
        except asyncio.CancelledError:
            self._abort(leg_id)
            raise
        return leg

    def retire(self) -> None:
        """Take no new request, and close when the open ones have ended."""
        self.ready, self._retired = False, True
        self._close_if_finished()

    def close(self) -> None:
        self.closed = self._retired = True
        self._dialler.close()
        self._end_all("we closed it")

    def _connection_changed(self, connected: bool) -> None:
        if connected:
            self._outbox.add(records.Hello(self.incarnation))
        else:
            self._note_break("the connection was lost")

    def _break(self, why: str) -> None:
        if not self.closed:
            self._dialler.redial()
            self._note_break(why)

    def _note_break(self, why: str) -> None:
        if self.ready:
            log.warning("the link to %s broke: %s", self._peer, why)
            self._warn_unless_ready_soon()
        self._end_all(why)

    def _warn_unless_ready_soon(self) -> None:
        def check() -> None:
            if not self.ready and not self._retired:
                log.warning(
                    "cannot reach the link of %s at port %d, so using HTTP; "
                    "if it is running, give it our --cluster-key or none, as we have, "
                    "and a --link-port that the network lets through; also see its log",
                    self._peer,
                    self.address.port,
                )

        asyncio.get_running_loop().call_later(_PATIENCE, check)

    def _end_all(self, why: str) -> None:
        self.ready = False
        message = f"the link to {self._peer} broke: {why}"
        for leg_id in list(self._legs):
            self._end(leg_id, ProxyError(502, message, cause=Cause.DIED))

    def _receive(self, frames: list[bytes]) -> None:
        try:
            batch = records.decode(frames)
        except ValueError as error:
            self._break(f"it sent a message that we cannot read: {error}")
            return
        try:
            self._deliver(batch)
        except Exception:
            # The rest of the batch is lost, and no reply may go on with a hole in it.
            log.exception("failed on a message from the link of %s", self._peer)
            self._break("we failed on one of its messages")

    def _deliver(self, batch: list[records.Record]) -> None:
        for record in batch:
            if type(record) is records.Tokens:
                self._deliver_tokens(record)
            else:
                self._handle(record)

    def _deliver_tokens(self, tokens: records.Tokens) -> None:
        lanes = list(map(self._lanes.get, tokens.ids))
        if lanes and all(lanes):
            ClientLane.take_sifted(cast(list[ClientLane], lanes), tokens.chunks, tokens.notes)
            return
        # Some stream has ended, or has no lane just now. Its lane can change with each event.
        for leg_id, chunk, note in zip(tokens.ids, tokens.chunks, tokens.notes, strict=True):
            if lane := self._lanes.get(leg_id):
                ClientLane.take_sifted((lane,), (chunk,), (note,))
            elif leg := self._legs.get(leg_id):
                event = leg.reader.with_ids(unframed(chunk), note)
                if not (leg.lane and leg.lane.take(event)):
                    leg.push(event)

    def _handle(self, record: records.Record) -> None:
        match record:
            case records.Data(leg_id, data) if leg_id in self._legs:
                self._legs[leg_id].push(data)
            case records.Head(leg_id, status, headers) if leg_id in self._legs:
                self._legs[leg_id].begin(Head(status, headers))
            case records.Ask(leg_id, size) if leg_id in self._legs:
                self._legs[leg_id].give_credit(size)
            case records.Credit(leg_id, size) if leg_id in self._legs:
                self._legs[leg_id].upload.credit(size)
            case records.End(leg_id):
                self._end(leg_id, None)
            case records.Fail(leg_id, status, message, cause):
                self._end(leg_id, ProxyError(status.value, message, cause=read_cause(cause)))
            case records.Hello(incarnation) if incarnation != self.incarnation:
                self._break("another process answers there, or it could not read us")
            case records.Hello() if not self._retired:
                self.ready = True
                log.info("using the link to %s, at port %d", self._peer, self.address.port)

    def _abort(self, leg_id: int) -> None:
        if leg_id in self._legs:
            self._outbox.add(records.Abort(leg_id))
            self._forget(leg_id)

    def _end(self, leg_id: int, error: ProxyError | None) -> None:
        if leg_id in self._legs:
            self._forget(leg_id).end(error)

    def _forget(self, leg_id: int) -> _LinkLeg:
        leg = self._legs.pop(leg_id)
        self._lanes.pop(leg_id, None)
        leg.upload.close()
        self._close_if_finished()
        return leg

    def _close_if_finished(self) -> None:
        if self._retired and not self._legs and not self.closed:
            self.close()
