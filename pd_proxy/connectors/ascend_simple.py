"""AscendSimpleConnector: the decoder finds its KV by the request's id, and cannot prefill."""

import math

from pd_proxy.connectors.base import HandoffFacts
from pd_proxy.connectors.vllm import VllmConnector


class AscendSimple(VllmConnector):
    """Joins the two legs by their request id alone."""

    decoder_can_prefill = False
    has_fixed_peers = True
    kv_lease = math.inf

    def request_id(self, facts: HandoffFacts) -> str:
        # The engines only need the same id twice. This shape is the one their operators know.
        prefill = facts.prefiller.endpoint.address.authority
        decode = facts.decoder.endpoint.address.authority
        return f"___prefill_addr_{prefill}___decode_addr_{decode}_{facts.id}"
