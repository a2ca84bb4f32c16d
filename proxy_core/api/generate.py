"""vLLM's /inference/v1/generate, to which RL frameworks send token ids."""

from proxy_core.api.nested import NestedRoute
from proxy_core.http.body import RequestBody


class Generate(NestedRoute):
    """Its prompt is one list of token ids, and so is each choice's output."""

    ids_field = "token_ids"
    prompt_fields = (ids_field,)
    media_fields = ("features", "content_parts")
    truncation_field = ""
    streams_ids = True
    cure_if_missing = "start every engine with --enable-scale-out"

    def prompt_is_token_ids(self, body: RequestBody) -> bool:
        return True
