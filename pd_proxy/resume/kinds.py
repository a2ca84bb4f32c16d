"""Which transcript, and so which way to resume, a route's streams have."""

from pd_proxy.resume.native_resumption import NativeResumption
from pd_proxy.resume.native_transcript import NativeTranscript
from pd_proxy.resume.plan import Original
from pd_proxy.resume.resumption import Resumption
from pd_proxy.resume.tokenizer import Tokenizer
from pd_proxy.resume.transcript import Transcript
from proxy_core.api import NATIVE
from proxy_core.family.requests import RETURN_TOKEN_IDS
from proxy_core.http.field_values import is_true


def new_transcript(original: Original) -> Transcript:
    route, body, family = original
    if route is NATIVE:
        return NativeTranscript(family.readers[route])
    keeps_ids = is_true(body, RETURN_TOKEN_IDS)
    return Transcript(family.readers[route], keeps_ids, family.resumes.ids_come_last(route))


def new_resumption(original: Original, transcript: Transcript, tokenizer: Tokenizer) -> Resumption:
    if isinstance(transcript, NativeTranscript):
        return NativeResumption(original, transcript, tokenizer)
    return Resumption(original, transcript, tokenizer)
