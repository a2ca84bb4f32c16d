"""Engines that are not disaggregated: each serves whole requests."""

from pd_proxy.connectors.base import Connector
from proxy_core.endpoints.endpoint import Endpoint


class NoHandoff(Connector):
    """It is never asked for a patch."""

    has_prefill_stage = False

    def objection(self, endpoint: Endpoint) -> str:
        why = "--connector none has no prefill stage; register it as a decoder"
        return why if endpoint.role == "prefill" else ""
