"""vLLM as an engine family."""

from proxy_core.family import EngineFamily
from proxy_core.vllm import probes, refusals, requests, resumes

VLLM = EngineFamily(probes=probes, requests=requests, resumes=resumes, refusals=refusals)
