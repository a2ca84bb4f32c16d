"""LMCacheMPConnector: KV is stored after the prefiller has replied, and its workers report that."""

from pd_proxy.connectors.base import Connector, HandoffMode


class LmCache(Connector):
    order = HandoffMode.GATED
    finds_kv_by_content = True
    signal_timeout = 10.0
