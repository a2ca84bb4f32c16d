"""SGLang as an engine family."""

from proxy_core.api import GENERATE
from proxy_core.family import EngineFamily
from proxy_core.sglang import probes, requests
from proxy_core.sglang.readers import READERS
from proxy_core.sglang.refusals import REFUSALS
from proxy_core.sglang.resumes import RESUMES

SGLANG = EngineFamily(
    "SGLang",
    probes,
    requests,
    RESUMES,
    REFUSALS,
    READERS,
    translators={},
    foreign_routes=(GENERATE,),
)
