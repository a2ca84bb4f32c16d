"""vLLM as an engine family."""

from proxy_core.family import EngineFamily
from proxy_core.vllm import probes, requests, resumes
from proxy_core.vllm.readers import READERS
from proxy_core.vllm.refusals import REFUSALS
from proxy_core.vllm.translation import TRANSLATORS

VLLM = EngineFamily("vLLM", probes, requests, resumes, REFUSALS, READERS, TRANSLATORS)
