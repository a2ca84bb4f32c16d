"""vLLM as an engine family."""

from proxy_core.api import NATIVE
from proxy_core.family import EngineFamily
from proxy_core.vllm import probes, requests
from proxy_core.vllm.readers import READERS
from proxy_core.vllm.refusals import REFUSALS
from proxy_core.vllm.resumes import RESUMES
from proxy_core.vllm.translation import TRANSLATORS

VLLM = EngineFamily(
    "vLLM", probes, requests, RESUMES, REFUSALS, READERS, TRANSLATORS, foreign_routes=(NATIVE,)
)
