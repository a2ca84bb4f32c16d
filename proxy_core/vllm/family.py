"""vLLM as an engine family."""

from proxy_core.family import EngineFamily
from proxy_core.vllm import refusals, requests, resumes

VLLM = EngineFamily(requests=requests, resumes=resumes, refusals=refusals)
