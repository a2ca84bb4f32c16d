"""Whether the other nodes of the group let this one serve. No I/O."""

from typing import Any

from dp_proxy.step_sync.peer_messages import PeerState


class PeerGroup:
    def __init__(self, name: str, nodes: int) -> None:
        self.name = name
        self.nodes = nodes
        self.peers: list[PeerState] = []

    def set_peers(self, peers: list[PeerState]) -> None:
        self.peers = peers

    def why_broken(self) -> str:
        """Why ranks that share a collective cannot step, if that is another node's doing."""
        present = len(self.peers) + 1
        if present < self.nodes:
            return (
                f"group {self.name!r} has {present} of its {self.nodes} nodes (nodes learn of each "
                "other from a PD proxy, and must reach each other's --group-port)"
            )
        faulty = [peer for peer in self.peers if peer.fault]
        # Of too many nodes, the faulty one may be the stranger.
        if faulty and present == self.nodes:
            return f"node {faulty[0].http_address} of group {self.name!r}: {faulty[0].fault}"
        return ""

    def why_cut_off(self) -> str:
        """For the other nodes, which may hear everyone, and would otherwise go on serving.

        It depends on whom we hear and not on their faults, so no two nodes wait for each other.
        """
        present = len(self.peers) + 1
        # A node that disagrees with us on the number is a reason that they see for themselves.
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

    def status(self) -> dict[str, Any]:
        peers = [
            {"address": peer.http_address, "fault": peer.fault, "draining": peer.draining}
            for peer in self.peers
        ]
        return {"name": self.name, "nodes": self.nodes, "peers": peers}
