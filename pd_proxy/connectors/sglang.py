"""SGLang's hand-off: both legs name the prefiller's bootstrap server, and meet in a room there.

A decoder answers from whatever was prefilled in its room, and reports no error. So the room comes
from the attempt's id, which is random and is never used twice. Neither engine keeps anything for a
hand-off that has been closed, so there is no lease, and one leg's end closes the other.
"""

import functools

import xxhash

from pd_proxy.connectors.base import Connector, HandoffFacts, HandoffMode, Mender
from proxy_core.api import NATIVE
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.family import EngineFamily
from proxy_core.http.field_values import is_true
from proxy_core.http.messages import dp_rank_header
from proxy_core.http.patch import Patch
from proxy_core.sglang import native_handoff, requests
from proxy_core.sglang.family import SGLANG
from registry.address import Address

_BOOTSTRAP_PORT = 8998


class Sglang(Connector):
    """Gives both legs the same room."""

    family: EngineFamily | None = SGLANG
    mode = HandoffMode.TOGETHER
    decoder_can_prefill = False
    decoder_can_wait = decoder_reports_prefill = True

    def side_channels(self, prefiller: Endpoint) -> list[Address]:
        is_known = prefiller.kv_address or prefiller.traits.bootstrap_port
        return [_bootstrap_server(prefiller)] if is_known else []

    def prefill_patch(self, facts: HandoffFacts) -> Patch:
        exchange, to_rank = facts.exchange, dp_rank_header(facts.prefiller.dp_rank)
        patch = requests.one_token_patch(exchange.route, exchange.body) | self.decode_patch(facts)
        return patch | Patch(headers=to_rank) if to_rank else patch

    def decode_patch(self, facts: HandoffFacts) -> Patch:
        prefiller, server = facts.prefiller, _bootstrap_server(facts.prefiller.endpoint)
        # It is below 2**63, and never 0, which SGLang's own probes use.
        room = (xxhash.xxh3_64_intdigest(facts.id.encode()) >> 2) + 2**61
        fields: dict[str, object] = {"bootstrap_host": server.host, "bootstrap_port": server.port}
        if (rank := prefiller.dp_rank) is not None:
            # By default, the room's remainder must be the rank.
            room += rank - room % len(prefiller.endpoint.present_members)
            fields["disagg_prefill_dp_rank"] = rank
        fields["bootstrap_room"] = room
        return Patch(fields) | requests.id_patch(facts.exchange.route, facts.id)

    def reply_mender(self, exchange: Exchange) -> Mender | None:
        mend: Mender
        if exchange.route is NATIVE:
            native_handoff.refuse_what_is_lost(exchange.body)
            is_wanted = native_handoff.wants_prefillers_logprobs(exchange.body)
            mend = native_handoff.with_prefillers_logprobs
        else:
            is_wanted = requests.wants_prompt_logprobs(exchange.body)
            mend = functools.partial(requests.with_prompt_logprobs, exchange.route)
        if not is_wanted:
            return None
        if is_true(exchange.body, "stream"):
            why = "only the prefiller has some of these logprobs, so ask for them without `stream`"
            raise ProxyError(400, why, "stream")
        return mend


def _bootstrap_server(prefiller: Endpoint) -> Address:
    port = prefiller.traits.bootstrap_port or _BOOTSTRAP_PORT
    return prefiller.kv_address or Address(prefiller.address.host, port)
