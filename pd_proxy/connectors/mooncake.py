"""vLLM's own MooncakeConnector: the legs run together, joined by a transfer id.

The decoder must be told the prefill rank's engine id, which only the bootstrap server knows.
"""

import msgspec

from pd_proxy.connectors.base import HandoffFacts, HandoffMode
from pd_proxy.connectors.vllm import VllmConnector
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.vllm.requests import KvParams
from registry.address import Address

_BOOTSTRAP_PORT = 8998


class _Rank(msgspec.Struct):
    engine_id: str


_RANKS = msgspec.json.Decoder(dict[int, _Rank])


class Mooncake(VllmConnector):
    """Names the same transfer on both legs, and tells the decoder which rank has the KV."""

    mode = HandoffMode.TOGETHER
    decoder_can_wait = True
    needs_bootstrap = True
    kv_lease = 480.0

    def side_channels(self, prefiller: Endpoint) -> list[Address]:
        return [prefiller.kv_address or Address(prefiller.address.host, _BOOTSTRAP_PORT)]

    def needs_rank_header(self, facts: HandoffFacts) -> bool:
        return len(_ranks(facts)) > 1

    def prefill_rank(self, facts: HandoffFacts) -> int:
        ranks = sorted(_ranks(facts))
        named = facts.prefiller.dp_rank
        if named is None and ranks:
            # Left to itself, the engine could pick another rank than the decoder waits for.
            return ranks[facts.prefill_number % len(ranks)]
        if named not in ranks:
            why = f"has no rank {named or 0} in its bootstrap server, which lists {ranks}"
            raise facts.unusable(why)
        return named

    def prefill_params(self, facts: HandoffFacts) -> KvParams:
        return {
            "do_remote_decode": True,
            "do_remote_prefill": False,
            "transfer_id": f"xfer-{facts.id}",
        }

    def decode_params(self, facts: HandoffFacts) -> KvParams:
        [bootstrap] = self.side_channels(facts.prefiller.endpoint)
        return {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "remote_bootstrap_addr": bootstrap.url,
            "remote_engine_id": _ranks(facts)[self.prefill_rank(facts)].engine_id,
            "transfer_id": f"xfer-{facts.id}",
        }


def _ranks(facts: HandoffFacts) -> dict[int, _Rank]:
    try:
        return _RANKS.decode(facts.bootstrap)
    except (ValueError, RecursionError) as error:
        why = f"has a bootstrap server whose answer we cannot use: {error}"
        raise facts.unusable(why) from None
