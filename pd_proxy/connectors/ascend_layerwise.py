"""vllm-ascend's MooncakeLayerwiseConnector.

The decoder allocates blocks and tells the proxy of them. The prefiller then pushes into those
blocks, layer by layer.
"""

import math

import msgspec

from pd_proxy.connectors.base import HandoffFacts, HandoffMode
from pd_proxy.connectors.vllm import VllmConnector
from proxy_core.vllm.requests import KvParams


class AscendLayerwise(VllmConnector):
    """Gives the prefiller the parameters that the decoder has posted to us."""

    mode = HandoffMode.DECODE_FIRST
    decoder_can_wait = True
    kv_lease = math.inf  # it is the decoder that holds blocks, until the prefiller has filled them
    # A busy decoder calls back only when the request has left its queue.
    signal_timeout = 300.0

    def prefill_params(self, facts: HandoffFacts) -> KvParams:
        return msgspec.Raw(facts.callback)

    def decode_params(self, facts: HandoffFacts) -> KvParams:
        return {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "metaserver": facts.callback_url,
        }
