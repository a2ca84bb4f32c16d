"""The engine families. An engine that has not been recognised is taken to be of the first."""

from proxy_core.sglang.family import SGLANG
from proxy_core.vllm.family import VLLM

FAMILIES = (VLLM, SGLANG)
