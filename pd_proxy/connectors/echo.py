"""NixlConnector, and vllm-ascend's MooncakeConnectorV1.

The prefiller returns KV parameters, and the decoder pulls with them.
"""

import re

import msgspec

from pd_proxy.connectors.base import Connector, HandOff, Unusable
from pd_proxy.request.legs import KvParams
from proxy_core.http.body import NULL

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


# A build from source may call itself 0.1.dev, however new it is.
_RELEASE = re.compile(r"0\.(9|\d\d)\.\d")
_FIRST_TO_RENEW = 22
_SHORTEST_FIXED_LEASE = 120.0

_REPLY = msgspec.json.Decoder(_PrefillReply)
_PARAMS = msgspec.json.Decoder(dict[str, msgspec.Raw] | None)


class Echo(Connector):
    needs_decode_params = True
    reads_blocks_blindly = True

    def prefill_params(self, hand_off: HandOff) -> KvParams:
        return _ASK_FOR_PARAMS

    def decode_params(self, hand_off: HandOff) -> KvParams:
        try:
            params = _REPLY.decode(hand_off.prefill_reply).kv_transfer_params
            return params.copy() if _PARAMS.decode(params) else None
        except (ValueError, RecursionError) as error:
            raise Unusable(f"sent a reply that we cannot use: {error}") from None


class Nixl(Echo):
    kv_lease = 30.0

    def lease_terms(self, prefillers_version: str) -> tuple[float, bool]:
        if (release := _RELEASE.match(prefillers_version)) and int(release[1]) < _FIRST_TO_RENEW:
            return _SHORTEST_FIXED_LEASE, False
        return self.kv_lease, True


class AscendMooncake(Echo):
    kv_lease = 480.0
