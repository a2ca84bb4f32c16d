"""AscendSimpleConnector: the decoder finds its KV by the request's id, and cannot prefill."""

import math

from pd_proxy.connectors.base import Connector, HandOff


class AscendSimple(Connector):
    decoder_can_prefill = False
    kv_lease = math.inf

    def request_id(self, hand_off: HandOff) -> str:
        # The engines only need the same id twice. This shape is the one their operators know.
        prefill = hand_off.prefill_engine.address.authority
        decode = hand_off.decoder.endpoint.address.authority
        return f"___prefill_addr_{prefill}___decode_addr_{decode}_{hand_off.id}"
