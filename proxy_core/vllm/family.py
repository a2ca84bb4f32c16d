"""vLLM as an engine family."""

from proxy_core.api import GENERATE
from proxy_core.family import EngineFamily
from proxy_core.vllm import probes, refusals, requests, resumes
from proxy_core.vllm.id_reader import IdReader
from proxy_core.vllm.readers import READERS
from proxy_core.vllm.translation import TRANSLATORS

_READERS = READERS | {GENERATE: IdReader()}

VLLM = EngineFamily(probes, requests, resumes, refusals, _READERS, TRANSLATORS)
