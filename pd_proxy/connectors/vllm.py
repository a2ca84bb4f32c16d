"""What all of vLLM's connectors have in common."""

from pd_proxy.connectors.base import Connector, HandoffFacts
from proxy_core.family import EngineFamily
from proxy_core.family.probes import PROBE_ID
from proxy_core.http.messages import dp_rank_header
from proxy_core.http.patch import Patch
from proxy_core.vllm.family import VLLM
from proxy_core.vllm.requests import (
    KvParams,
    id_patch,
    kv_fields,
    one_token_patch,
)


class VllmConnector(Connector):
    """The prefill asks for one token, and both legs share a request id.

    A subclass says what each leg's `kv_transfer_params` hold. By default they have none.
    """

    family: EngineFamily | None = VLLM

    def prefill_params(self, facts: HandoffFacts) -> KvParams:
        return None

    def decode_params(self, facts: HandoffFacts) -> KvParams:
        return None

    def request_id(self, facts: HandoffFacts) -> str:
        return facts.id

    def prefill_rank(self, facts: HandoffFacts) -> int | None:
        """Return the rank behind the prefiller's port. With None, the engine picks."""
        return facts.prefiller.dp_rank

    def prefill_patch(self, facts: HandoffFacts) -> Patch:
        one_token = one_token_patch(facts.exchange.route, facts.exchange.body)
        patch = one_token | self.patch_with(self.prefill_params(facts), facts)
        to_rank = dp_rank_header(self.prefill_rank(facts))
        return patch | Patch(headers=to_rank) if to_rank else patch

    def decode_patch(self, facts: HandoffFacts) -> Patch | None:
        return self.patch_with(self.decode_params(facts), facts)

    def patch_with(self, params: KvParams, facts: HandoffFacts) -> Patch:
        """Return the patch that gives a leg these parameters and the hand-off's request id."""
        exchange = facts.exchange
        request_id = self.request_id(facts)
        if facts.id.startswith(PROBE_ID):
            request_id = PROBE_ID + request_id.removeprefix(PROBE_ID)
        return Patch(kv_fields(params, exchange.body)) | id_patch(exchange.route, request_id)
