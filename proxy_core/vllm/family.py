"""vLLM as an engine family."""

from proxy_core.family import EngineFamily
from proxy_core.vllm import probes, refusals, requests, resumes
from proxy_core.vllm.readers import READERS
from proxy_core.vllm.translation import TRANSLATORS

VLLM = EngineFamily(probes, requests, resumes, refusals, READERS, TRANSLATORS)
