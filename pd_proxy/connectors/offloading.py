"""OffloadingConnector's P2P tier: the decoder dials the prefill rank's side channel."""

from typing import Any

from pd_proxy.connectors.base import HandoffFacts
from pd_proxy.connectors.vllm import VllmConnector
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.vllm.requests import KvParams
from registry.address import Address

SIDE_CHANNEL_PORT = 5710


class _Tier(VllmConnector):
    """Tells the decoder the side channel of the prefill rank."""

    decoder_can_wait = has_store = True
    kv_unit = 16

    def needs_rank_header(self, facts: HandoffFacts) -> bool:
        return facts.prefiller.dp_rank is not None

    def side_channels(self, prefiller: Endpoint) -> list[Address]:
        first = prefiller.kv_address or Address(prefiller.address.host, SIDE_CHANNEL_PORT)
        return [Address(first.host, first.port + rank) for rank in range(len(prefiller.members))]

    def _source(self, facts: HandoffFacts) -> dict[str, Any]:
        first, *_ = self.side_channels(facts.prefiller.endpoint)
        port = first.port + (facts.prefiller.dp_rank or 0)
        return {"kv_request_id": facts.id, "remote_host": first.host, "remote_port": port}


class Offloading(_Tier):
    """The prefiller holds the KV for one decoder, which waits up to 30 s for it."""

    kv_lease = 60.0

    def prefill_params(self, facts: HandoffFacts) -> KvParams:
        return {"remote_decoder": {"kv_request_id": facts.id}}

    def decode_params(self, facts: HandoffFacts) -> KvParams:
        return {"remote_prefiller": self._source(facts)}


class OffloadingP2p(_Tier):
    """The decoder asks what the prefiller has cached, and computes the rest."""

    def decode_params(self, facts: HandoffFacts) -> KvParams:
        return {"remote_kv_source": self._source(facts)}
