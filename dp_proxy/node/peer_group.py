"""Whether the other nodes of the group let this one serve. No I/O."""

from dp_proxy.step_sync.peer_messages import PeerState
from proxy_core.status import GroupStatus, PeerStatus


class PeerGroup:
    """The last known state of this node's peers, and what it means for this node."""

    def __init__(self, name: str, nodes: int) -> None:
        self.name = name
        self.nodes = nodes
        self.peers: list[PeerState] = []

    def set_peers(self, peers: list[PeerState]) -> None:
        self.peers = peers

    def why_broken(self) -> str:
        """Why the group's ranks cannot step, if another node is the cause."""
        present = len(self.peers) + 1
        if present < self.nodes:
            return (
                f"group {self.name!r} has {present} of its {self.nodes} nodes (nodes learn of each "
                "other from a PD proxy, and must reach each other's --group-port)"
            )
        faulty = [peer for peer in self.peers if peer.fault]
        # If too many nodes are present, the faulty one may not belong to the group at all.
        if faulty and present == self.nodes:
            return f"node {faulty[0].http_address} of group {self.name!r}: {faulty[0].fault}"
        return ""

    def why_cut_off(self) -> str:
        """The fault to report to our peers when we do not hear all of them.

        The peers may still hear every node, and would go on serving without this report. It
        ignores the peers' own faults, so that two nodes never wait for each other to recover.
        """
        present = len(self.peers) + 1
        # A disagreement on --group-nodes needs no report, because the peers see it themselves.
        if present >= self.nodes or any(peer.nodes != self.nodes for peer in self.peers):
            return ""
        return (
            f"it hears only {present} of the {self.nodes} nodes, itself included "
            "(all must reach its --group-port)"
        )

    def why_withdrawn(self) -> str:
        """Why no new request is taken, although open ones can finish."""
        if len(self.peers) >= self.nodes:
            others = ", ".join(peer.http_address for peer in self.peers)
            return (
                f"--group-nodes is {self.nodes}, but {len(self.peers) + 1} nodes are in group "
                f"{self.name!r}: this one and {others}"
            )
        for peer in self.peers:
            if peer.nodes != self.nodes:
                return (
                    f"--group-nodes is {self.nodes} here, and {peer.nodes} on {peer.http_address}"
                )
            if peer.draining:
                return f"node {peer.http_address} of group {self.name!r} is draining"
        return ""

    def has_open_requests(self) -> bool:
        return not all(peer.drained for peer in self.peers)

    def status(self) -> GroupStatus:
        peers = [PeerStatus(peer.http_address, peer.fault, peer.draining) for peer in self.peers]
        return GroupStatus(self.name, self.nodes, peers)
