"""What one sequence's attempts have in common."""

import time
from dataclasses import dataclass

from pd_proxy.kv.release import HeldKv
from pd_proxy.request.sequences import Sequences
from pd_proxy.resume.boundary import BoundaryCheck
from pd_proxy.resume.client_stream import ClientStream
from pd_proxy.retry_policy import Attempts
from pd_proxy.scheduling.queue import Need, Queue
from proxy_core.endpoints.endpoint import Member
from proxy_core.endpoints.pool import Reservation
from proxy_core.exchange.exchange import Exchange
from proxy_core.observe.timeline import QUEUE
from proxy_core.scheduling.policy import Demand


@dataclass(slots=True)
class Journey:
    exchange: Exchange
    sequences: Sequences
    client: ClientStream
    need: Need
    attempts: Attempts
    held: HeldKv | None = None
    unproven_prefiller: Member | None = None  # its KV has yet to give a token

    async def wait_in(self, queue: Queue, demand: Demand) -> Reservation:
        started = time.monotonic()
        try:
            return await queue.reserve(self.need, demand)
        finally:
            self.exchange.timeline.add(QUEUE, started, queue.pool.role)

    async def rewind(self, seams: BoundaryCheck) -> bool:
        """Make the request carry on from what the client has. False if it cannot."""
        if continuation := await self.client.rewind(seams, self.need.model):
            self.exchange.body = continuation
        return continuation is not None
