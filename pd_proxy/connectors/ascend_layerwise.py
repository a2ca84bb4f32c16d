"""vllm-ascend's MooncakeLayerwiseConnector.

The decoder allocates blocks and tells the proxy of them. The prefiller then pushes into those
blocks, layer by layer.
"""

import math

import msgspec

from pd_proxy.connectors.base import Connector, HandOff, HandoffMode
from pd_proxy.request.legs import KvParams


class AscendLayerwise(Connector):
    order = HandoffMode.DECODE_FIRST
    decoder_can_wait = True
    kv_lease = math.inf  # it is the decoder that holds blocks, until the prefiller has filled them
    # A busy decoder calls back only when the request has left its queue.
    signal_timeout = 300.0

    def prefill_params(self, hand_off: HandOff) -> KvParams:
        return msgspec.Raw(hand_off.callback)

    def decode_params(self, hand_off: HandOff) -> KvParams:
        return {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "metaserver": hand_off.callback_url,
        }
