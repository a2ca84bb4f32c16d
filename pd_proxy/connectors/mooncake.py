"""vLLM's own MooncakeConnector: the legs run together, joined by a transfer id.

The decoder must be told the prefill rank's engine id, which only the bootstrap server knows.
"""

import msgspec

from pd_proxy.connectors.base import Connector, HandOff, HandoffMode, Unusable
from pd_proxy.request.legs import KvParams
from proxy_core.endpoints.endpoint import Endpoint
from registry.address import Address

_BOOTSTRAP_PORT = 8998


class _Rank(msgspec.Struct):
    engine_id: str


_RANKS = msgspec.json.Decoder(dict[int, _Rank])


class Mooncake(Connector):
    order = HandoffMode.TOGETHER
    decoder_can_wait = True
    needs_bootstrap = True
    kv_lease = 480.0

    def side_channels(self, prefiller: Endpoint) -> list[Address]:
        return [prefiller.kv_address or Address(prefiller.address.host, _BOOTSTRAP_PORT)]

    def prefill_rank(self, hand_off: HandOff) -> int:
        ranks = sorted(_ranks(hand_off))
        if hand_off.prefill_rank is None and ranks:
            # Left to itself, the engine could pick another rank than the decoder waits for.
            return ranks[hand_off.prefill_number % len(ranks)]
        if hand_off.prefill_rank not in ranks:
            wanted = hand_off.prefill_rank or 0
            raise Unusable(f"has no rank {wanted} in its bootstrap server, which lists {ranks}")
        return hand_off.prefill_rank

    def prefill_params(self, hand_off: HandOff) -> KvParams:
        return {
            "do_remote_decode": True,
            "do_remote_prefill": False,
            "transfer_id": f"xfer-{hand_off.id}",
        }

    def decode_params(self, hand_off: HandOff) -> KvParams:
        [bootstrap] = self.side_channels(hand_off.prefill_engine)
        return {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "remote_bootstrap_addr": bootstrap.url,
            "remote_engine_id": _ranks(hand_off)[hand_off.prefill_rank or 0].engine_id,
            "transfer_id": f"xfer-{hand_off.id}",
        }


def _ranks(hand_off: HandOff) -> dict[int, _Rank]:
    try:
        return _RANKS.decode(hand_off.bootstrap)
    except (ValueError, RecursionError) as error:
        raise Unusable(f"has a bootstrap server whose answer we cannot use: {error}") from None
