"""NixlConnector, and vllm-ascend's MooncakeConnectorV1.

The prefiller returns KV parameters, and the decoder pulls with them.
"""

import msgspec

from pd_proxy.connectors.base import Connector, HandOff, Unusable
from pd_proxy.request.legs import KvParams
from proxy_core.body import NULL

_ASK_FOR_PARAMS = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}


class _PrefillReply(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = NULL


_REPLY = msgspec.json.Decoder(_PrefillReply)
_PARAMS = msgspec.json.Decoder(dict[str, msgspec.Raw] | None)


class Echo(Connector):
    needs_decode_params = True

    def __init__(self, kv_lease: float) -> None:
        self.kv_lease = kv_lease

    def prefill_params(self, hand_off: HandOff) -> KvParams:
        return _ASK_FOR_PARAMS

    def decode_params(self, hand_off: HandOff) -> KvParams:
        try:
            params = _REPLY.decode(hand_off.prefill_reply).kv_transfer_params
            return params.copy() if _PARAMS.decode(params) else None
        except (ValueError, RecursionError) as error:
            raise Unusable(f"sent a reply that we cannot use: {error}") from None
