"""The KV connectors, one file each, by the names that --connector takes."""

from pd_proxy.connectors.ascend_layerwise import AscendLayerwise
from pd_proxy.connectors.ascend_simple import AscendSimple
from pd_proxy.connectors.base import Connector
from pd_proxy.connectors.echo import AscendMooncake, Nixl
from pd_proxy.connectors.lmcache import LmCache
from pd_proxy.connectors.mooncake import Mooncake
from pd_proxy.connectors.none import NoHandoff
from pd_proxy.connectors.offloading import Offloading, OffloadingP2p
from pd_proxy.connectors.p2p_nccl import P2pNccl
from pd_proxy.connectors.sglang import Sglang
from pd_proxy.connectors.shared_storage import SharedStorage

CONNECTORS: dict[str, Connector] = {
    "nixl": Nixl(),
    "ascend-simple": AscendSimple(),
    "ascend-mooncake": AscendMooncake(),
    "ascend-layerwise": AscendLayerwise(),
    "mooncake": Mooncake(),
    "p2p-nccl": P2pNccl(),
    "offloading": Offloading(),
    "offloading-p2p": OffloadingP2p(),
    "lmcache": LmCache(),
    "shared-storage": SharedStorage(),
    "sglang": Sglang(),
    "none": NoHandoff(),
}
