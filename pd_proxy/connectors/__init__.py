"""KV hand-off dialects, one file each."""

from pd_proxy.connectors.ascend_simple import AscendSimple
from pd_proxy.connectors.base import Connector
from pd_proxy.connectors.nixl import Nixl

CONNECTORS: dict[str, Connector] = {
    "nixl": Nixl(),
    "ascend-simple": AscendSimple(),
}
