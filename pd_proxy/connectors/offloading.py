"""OffloadingConnector's P2P tier: the decoder dials the prefill rank's side channel."""

from typing import Any

from pd_proxy.connectors.base import Connector, HandOff
from pd_proxy.request.legs import KvParams

SIDE_CHANNEL_PORT = 5710


class Offloading(Connector):
    """The prefiller holds the KV for one decoder, which waits up to 30 s for it."""

    decoder_can_wait = True

    def prefill_params(self, hand_off: HandOff) -> KvParams:
        return {"remote_decoder": {"kv_request_id": hand_off.id}}

    def decode_params(self, hand_off: HandOff) -> KvParams:
        return {"remote_prefiller": _source(hand_off)}


class OffloadingP2p(Connector):
    """The decoder asks what the prefiller has cached, and computes the rest."""

    decoder_can_wait = True

    def decode_params(self, hand_off: HandOff) -> KvParams:
        return {"remote_kv_source": _source(hand_off)}


def _source(hand_off: HandOff) -> dict[str, Any]:
    engine = hand_off.prefill_engine
    host, port = engine.address.host, SIDE_CHANNEL_PORT
    if engine.kv_address:
        host, port = engine.kv_address.host, engine.kv_address.port
    port += hand_off.prefill_rank or 0
    return {"kv_request_id": hand_off.id, "remote_host": host, "remote_port": port}
