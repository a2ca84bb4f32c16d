"""What one sequence's attempts have in common."""

from dataclasses import dataclass

from pd_proxy.recovery.release import HeldKv
from pd_proxy.request.sequences import Sequences
from pd_proxy.resume.client_stream import ClientStream
from proxy_core.exchange import Exchange
from proxy_core.members.engine import Member
from proxy_core.members.queue import Need


@dataclass(slots=True)
class Journey:
    exchange: Exchange
    sequences: Sequences
    client: ClientStream
    need: Need
    held: HeldKv | None = None
    last_prefiller: Member | None = None

    def rewind(self) -> bool:
        """Make the request carry on from what the client has. False if it cannot."""
        if continuation := self.client.rewind():
            self.exchange.body = continuation
        return continuation is not None
