"""These names are going away."""

from proxy_core.family import probes as neutral
from proxy_core.vllm import probes

ABORT, WAIT, KEEP = neutral.ABORT, neutral.WAIT, neutral.KEEP
with_mode, mode_of = probes.pause_query, probes.pause_mode
