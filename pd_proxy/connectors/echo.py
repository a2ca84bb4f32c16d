"""NixlConnector, and vllm-ascend's MooncakeConnectorV1.

The prefiller returns KV parameters, and the decoder pulls with them.
"""

from pd_proxy.connectors.base import HandoffFacts
from pd_proxy.connectors.vllm import VllmConnector
from proxy_core.http.patch import Patch
from proxy_core.vllm.requests import KvParams, kv_params_of, reported_lease
from proxy_core.vllm.versions import is_older_than

_ASK_FOR_PARAMS = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
# Before vLLM 0.22, NIXL's lease was longer and was not renewed.
_FIRST_TO_RENEW = 22
_SHORTEST_FIXED_LEASE = 120.0


class ParamsFromPrefiller(VllmConnector):
    """Gives the decoder the parameters that the prefiller has returned."""

    can_read_expired_kv = True

    def prefill_params(self, facts: HandoffFacts) -> KvParams:
        return _ASK_FOR_PARAMS

    def decode_patch(self, facts: HandoffFacts) -> Patch | None:
        try:
            params = kv_params_of(facts.prefill_reply)
        except ValueError as error:
            raise facts.unusable(f"sent a reply that we cannot use: {error}") from None
        return None if params is None else self.patch_with(params, facts)

    def reported_lease(self, facts: HandoffFacts) -> tuple[float, bool] | None:
        params = kv_params_of(facts.prefill_reply)
        return reported_lease(params) if params else None


class Nixl(ParamsFromPrefiller):
    """vLLM's NixlConnector."""

    kv_lease = 30.0

    def lease_terms(self, prefillers_version: str) -> tuple[float, bool]:
        if is_older_than(prefillers_version, _FIRST_TO_RENEW):
            return _SHORTEST_FIXED_LEASE, False
        return self.kv_lease, True


class AscendMooncake(ParamsFromPrefiller):
    """vllm-ascend's MooncakeConnectorV1, and its pull connectors, which report a shorter lease."""

    kv_lease = 480.0
