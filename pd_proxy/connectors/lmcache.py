"""LMCacheMPConnector: KV is stored after the prefiller has replied, and its workers report that."""

from pd_proxy.connectors.base import HandoffMode
from pd_proxy.connectors.vllm import VllmConnector


class LmCache(VllmConnector):
    """Sends no parameters, and waits for the workers' reports between the legs."""

    mode = HandoffMode.GATED
    finds_kv_by_content = has_store = True
    kv_unit = 256
    signal_timeout = 10.0
