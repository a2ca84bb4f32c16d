"""The sockets between the nodes of a group. After binding, they belong to the monitor thread.

A node listens with a SUB socket, and dials each peer with a PUB socket. It dials every peer that a
PD proxy has introduced, and every peer that it hears from. Once two nodes have met, they
need no PD proxy.
"""

import functools
import itertools
import logging
from collections.abc import Callable

import zmq

from dp_proxy.step_sync import peer_messages as messages
from dp_proxy.step_sync.peer_messages import PeerState, Progress, Report
from registry import clock, sockets
from registry.access import ClusterKey, ZapAuthenticator
from registry.address import Address
from registry.counter import ThrottledCounter
from registry.dialler import Dialler
from registry.expiry import ExpiryTable
from registry.hosts import Guard
from registry.messages import MAX_GROUP_NODES, BadMessage

log = logging.getLogger(__name__)

_EXPIRY = 2.0
_GOODBYE_LINGER = 0.3


class PeerChannel:
    """Exchanges reports with the group's other nodes, and tracks which of them are alive."""

    def __init__(
        self,
        context: sockets.Context,
        authenticator: ZapAuthenticator,
        guard: Guard,
        key: ClusterKey | None,
        group: str,
        host: str,
        port: int,
    ) -> None:
        self.dropped = ThrottledCounter(log, *BadMessage.KINDS)
        self._group = group
        self._listening = context.socket(zmq.SUB)
        # A peer reports every step, which could fill any queue while we are frozen. sockets.py says
        # why that must not happen.
        self._listening.setsockopt(zmq.RCVHWM, 0)
        self._listening.subscribe(b"")
        authenticator.protect(self._listening, guard)
        self.port = sockets.bind(self._listening, host, port)
        new_socket = functools.partial(sockets.pinging_socket, context, zmq.PUB)
        self._dial = functools.partial(Dialler, new_socket, key)
        self._diallers: dict[Address, Dialler] = {}
        self._sequence = itertools.count(1)
        self._newest: dict[str, int] = {}  # the sequence number of each peer's last report
        self._introduced: dict[Address, tuple[Address, ...]] = {}  # by PD proxy
        self._peers: dict[str, tuple[PeerState, Address]] = {}
        self._expiries: ExpiryTable[str] = ExpiryTable(_EXPIRY)
        self._ticked_at = 0.0
        self._own_state: PeerState | None = None
        self._shared: Progress | None = None  # None when the peers need a report at once
        self._known = (0, 0, 0)  # the newest step, real step and recount that the peers know of

    def start(
        self,
        on_progress: Callable[[str, Progress | None], None],
        on_peers: Callable[[list[PeerState]], None],
    ) -> None:
        """Start receiving. `on_progress` is called with None when a peer has gone."""
        self._on_progress, self._on_peers = on_progress, on_peers
        self._inbox = sockets.Inbox(self._listening, self._receive)

    def set_own_state(self, peer_state: PeerState) -> None:
        self._own_state, self._shared = peer_state, None

    def introduce(self, source: Address, peers: tuple[Address, ...]) -> None:
        self._introduced[source] = peers
        self._introduced = {
            pd_proxy: named for pd_proxy, named in self._introduced.items() if named
        }
        self._redial()

    def share(self, progress: Progress) -> None:
        """Send a report now, but only if it has news that a peer may have to act on."""
        last = self._shared
        if (
            last is None
            or (progress.expected, progress.busy) != (last.expected, last.busy)
            or self._with(progress) != self._known
        ):
            self._send(progress)

    def tick(self, progress: Progress) -> None:
        self._send(progress)
        self._inbox.drain(everything=True)
        now, before = clock.now(), self._ticked_at
        self._ticked_at = now
        # Expire no peer just after this process was frozen: ZeroMQ may have reports still to read.
        for name in self._expiries.expire(now) if now - before < _EXPIRY / 2 else ():
            self._lose(name, f"no word for {_EXPIRY:g} s")

    def close(self) -> None:
        self._send(Progress(), leaving=True)
        self._own_state = None
        self._inbox.close()
        for dialler in self._diallers.values():
            dialler.close(linger=_GOODBYE_LINGER)

    def _with(self, progress: Progress) -> tuple[int, int, int]:
        step, real, recount = self._known
        return max(step, progress.step), max(real, progress.real), max(recount, progress.recount)

    def _send(self, progress: Progress, leaving: bool = False) -> None:
        if self._own_state:
            report = Report(self._own_state, progress, next(self._sequence), leaving)
            message = messages.encode(report)
            for dialler in self._diallers.values():
                dialler.send(message)
            self._shared, self._known = progress, self._with(progress)

    def _receive(self, frames: list[bytes]) -> None:
        try:
            self._hear(messages.decode(frames))
        except BadMessage as bad:
            self.dropped.add(bad.kind, f"dropped a group's message, {bad.kind}: {bad}")

    def _hear(self, report: Report) -> None:
        node, name = report.node, report.node.http_address
        if node.group != self._group:
            raise BadMessage("unknown", f"{name!r:.300} is in group {node.group!r:.300}")
        if self._own_state and node.incarnation == self._own_state.incarnation:
            return  # this is our own report, because a PD proxy named an earlier address of ours
        known = self._peers.get(name)
        is_known = known is not None and known[0].incarnation == node.incarnation
        if is_known and report.sequence <= self._newest[name]:
            return  # this old report was delayed on a connection that has since been replaced
        if report.leaving:
            if is_known:
                self._lose(name, "it said goodbye")
            return
        if known and not is_known:
            self._lose(name, "it has restarted")
        if not known or known[0] != node:
            self._record(node)
        self._newest[name] = report.sequence
        self._expiries.renew(name, clock.now())
        if not self._is_surplus(name):
            self._known = self._with(report.progress)
            self._on_progress(name, report.progress)

    def _is_surplus(self, name: str) -> bool:
        """Whether the peer joined after the group was full. We ignore such a peer's steps."""
        most_peers = self._own_state.nodes - 1 if self._own_state else MAX_GROUP_NODES
        return len(self._peers) > most_peers and name in list(self._peers)[most_peers:]

    def _record(self, node: PeerState) -> None:
        name = node.http_address
        try:
            listens_at = Address(Address.parse(name).host, node.port)
        except ValueError as error:
            raise BadMessage("malformed", f"bad http_address: {error}") from None
        if name not in self._peers:
            if len(self._peers) >= MAX_GROUP_NODES:
                raise BadMessage("unknown", f"{name} is one node too many")
            log.info("node %s of our group joined", name)
            self._shared = None
        self._peers[name] = node, listens_at
        self._peers_changed()

    def _lose(self, name: str, why: str) -> None:
        log.info("node %s of our group left: %s", name, why)
        del self._peers[name], self._newest[name]
        self._expiries.release(name)
        self._on_progress(name, None)
        self._peers_changed()

    def _peers_changed(self) -> None:
        self._redial()
        self._on_peers([node for node, _ in self._peers.values()])

    def _redial(self) -> None:
        wanted = {address for _, address in self._peers.values()}.union(*self._introduced.values())
        for address in self._diallers.keys() - wanted:
            self._diallers.pop(address).close()
        for address in wanted - self._diallers.keys():
            self._diallers[address] = self._dial(address)
