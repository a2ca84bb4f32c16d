"""A node's parts, joined up, and what its routes say of them."""

from typing import Any

from dp_proxy.flow import DecodeOnRank
from dp_proxy.group import Group
from dp_proxy.loads import Loads
from dp_proxy.node import Node
from dp_proxy.peers.channel import Channel
from dp_proxy.peers.roll import Roll
from dp_proxy.peers.spokesman import Spokesman
from dp_proxy.rank_store import RankStore
from dp_proxy.settings import Settings
from dp_proxy.step_sync.copies import Copies
from dp_proxy.step_sync.idle_sender import IdleSender
from dp_proxy.step_sync.monitor import Monitor
from dp_proxy.step_sync.rules import StepSync, Tuning
from proxy_core.exchange import Exchanges
from proxy_core.members.engine import Engine
from proxy_core.members.pool import Pool
from proxy_core.members.prober import Prober
from proxy_core.routing.policies import RANK_POLICIES
from proxy_core.upstream import Upstream
from registry import sockets
from registry.address import Address
from registry.announcer import Announcer
from registry.messages import BadMessage, GroupOffer, Heartbeat, LinkOffer, Role
from registry.tally import total


class DpProxy:
    def __init__(
        self,
        settings: Settings,
        bound: Address,
        steps: sockets.Socket,
        channel: Channel | None,
        prober: Prober,
    ) -> None:
        self.announcers: list[Announcer] = []
        self.upstream = Upstream(settings.engine_api_key, prober)
        self.roll = Roll(settings.group or "", settings.group_nodes)
        self._settings = settings
        self._group = Group(settings.dp_size, Pool("rank", RANK_POLICIES[settings.policy]()))
        self._idles = IdleSender(settings.engine_api_key)
        filler_tokens = settings.filler_tokens if settings.idle_mode == "hold" else 0
        tuning = Tuning(settings.idle_after, settings.stuck_after, filler_tokens)
        self.monitor = Monitor(
            steps,
            StepSync(settings.dp_size, tuning),
            Copies(settings.notifies_per_step),
            self._idles,
            channel,
            send_idles=settings.idle_mode != "off",
        )
        self.drop_tallies = [reader.dropped for reader in (self.monitor, channel) if reader]
        store = RankStore(settings.state_dir, bound.port)
        self.node = node = Node(self._group, self.roll, store, prober, self.monitor, self.upstream)
        self._loads = Loads(self._group.pool, self._load_changed)
        self.exchanges = Exchanges(
            DecodeOnRank(
                self._group.pool, self.why_not_serving, self.monitor, self.upstream, self._loads
            )
        )
        self.spokesman = None
        if channel:
            offer, nodes = GroupOffer(self.roll.name, channel.port), settings.group_nodes
            self.spokesman = Spokesman(
                offer, nodes, node.incarnation, node.readiness, self.exchanges, self.monitor
            )
            self.spokesman.learn_address(settings.advertise or bound)
            node.on_change.append(self.spokesman.tell)

    def engines(self) -> list[Engine]:
        return self._group.ranks

    def why_not_serving(self) -> str:
        return self.node.readiness.why_not_serving()

    def heartbeat(
        self, own_address: Address, register_port: int, link: LinkOffer | None
    ) -> Heartbeat:
        if self.spokesman:
            self.spokesman.learn_address(own_address)
        reason = self.why_not_serving()
        return Heartbeat(
            Role.DECODE,
            own_address,
            zmq_address=Address(own_address.host, register_port).authority,
            incarnation=self.node.incarnation,
            ready=not reason,
            reason=reason,
            ranks=tuple(rank.report() for rank in self._group.ranks),
            link=link,
            group=self.spokesman.offer if self.spokesman else None,
            load=self._loads.report(),
        )

    def _load_changed(self, is_surprise: bool) -> None:
        if is_surprise or len(self.announcers) > 1:
            for announcer in self.announcers:
                announcer.announce_soon()

    def details(self) -> dict[str, Any]:
        idles, stuck_without = self._idles, self.node.readiness.stuck_without
        by_rank = dict(idles.sent_by_rank)  # one atomic copy, since the monitor thread writes to it
        return {
            "dp_size": self._group.size,
            "group": self.roll.status() if self.spokesman else None,
            "pd_proxies": [
                {"address": str(announcer.peer), "connected": announcer.connected}
                for announcer in self.announcers
            ],
            "step_sync": {
                "mode": self._settings.idle_mode,
                "steps_heard": self.monitor.steps_heard,
                "steps_from_strangers": self.node.strangers.counts["steps"],
                "idle_requests": idles.sent,
                "idle_requests_by_rank": {str(rank): sent for rank, sent in by_rank.items()},
                "fillers": idles.fillers_sent,
                "idle_requests_forbidden": self.monitor.idles_forbidden,
                "idle_failures": idles.faults.counts["failed"],
                "stuck": stuck_without is not None,
                "missing_ranks": stuck_without or [],
            },
            "dropped_messages": total(self.drop_tallies, BadMessage.KINDS),
        }
