"""Simulated KV connectors: the engines' side of a hand-off.

Like the real connectors, they rarely report an error when a proxy misuses them. Instead, the
decoder answers from the wrong KV, computes the prompt itself, or waits for ever.
"""

from engine_sim.kv.base import Dialect
from engine_sim.kv.by_content import LmCache, OffloadingP2p, SharedStorage
from engine_sim.kv.pull import AscendMooncake, AscendSimple, Mooncake, Nixl, Offloading
from engine_sim.kv.push import AscendLayerwise, P2pNccl

DIALECTS: dict[str, type[Dialect]] = {
    "nixl": Nixl,
    "ascend-simple": AscendSimple,
    "ascend-mooncake": AscendMooncake,
    "ascend-layerwise": AscendLayerwise,
    "mooncake": Mooncake,
    "p2p-nccl": P2pNccl,
    "offloading": Offloading,
    "offloading-p2p": OffloadingP2p,
    "lmcache": LmCache,
    "shared-storage": SharedStorage,
    "none": Dialect,
}
