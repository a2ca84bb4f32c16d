"""Any connector whose store both engines see, and that has written the KV before it replies."""

from pd_proxy.connectors.base import Connector


class SharedStorage(Connector):
    finds_kv_by_content = True
