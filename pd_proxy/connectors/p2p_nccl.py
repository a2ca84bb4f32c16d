"""P2pNcclConnector: each engine reads its peer's KV address out of the request's id.

A worker raises on an id without addresses, and a decoder waits for ever for KV that is not sent.
"""

import math

from pd_proxy.connectors.base import HandoffFacts
from pd_proxy.connectors.vllm import VllmConnector
from proxy_core.endpoints.endpoint import Endpoint

# Each worker adds its own rank in the whole engine to its peer's port.
_NO_SHARED_PORT = "p2p-nccl cannot address ranks behind one port (dp=N)"
_NO_ADDRESS = "p2p-nccl needs {} KV address: add ,kv=HOST:PORT to {}"


class P2pNccl(VllmConnector):
    """Writes both engines' KV addresses into the request id."""

    decoder_can_prefill = False
    kv_lease = math.inf
    binds_decode_rank = True

    def objection(self, endpoint: Endpoint) -> str:
        if len(endpoint.members) > 1 or any(rank.shares_port for rank in endpoint.ranks):
            return _NO_SHARED_PORT
        for rank in endpoint.ranks:
            if rank.kv_address:
                continue
            if rank.is_behind_proxy:
                return _NO_ADDRESS.format(f"rank {rank.name}'s", "that rank's address")
            return _NO_ADDRESS.format("its", "its address, or have it send heartbeats")
        return super().objection(endpoint)

    def request_id(self, facts: HandoffFacts) -> str:
        prefill, decode = facts.prefiller.endpoint.kv_address, facts.decoder.kv_address
        assert prefill
        assert decode
        return f"___prefill_addr_{prefill.authority}___decode_addr_{decode.authority}_{facts.id}"
