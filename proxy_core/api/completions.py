"""OpenAI's /v1/completions."""

from collections.abc import Sequence

from proxy_core.api.choices import ChoicesRoute
from proxy_core.api.media import BYTES_PER_TOKEN
from proxy_core.api.prompt_list import has_token_ids, prompts_in
from proxy_core.http.body import RequestBody

# A token's embedding is some 4,096 numbers of two bytes, in base64.
_EMBEDDED_BYTES_PER_TOKEN = 11_000


class Completions(ChoicesRoute):
    """Its `prompt` is a text, a list of token ids, or a list of either."""

    prompt_fields = ("prompt", "suffix")
    default_limit = 16

    def count_prompts(self, body: RequestBody) -> int:
        return len(body.read("prompt", prompts_in))

    def each_prompt(self, body: RequestBody) -> Sequence[RequestBody]:
        prompts = body.read("prompt", prompts_in)
        return [body.changed({"prompt": one}) for one in prompts] if len(prompts) > 1 else [body]

    def size_as_text(self, body: RequestBody) -> int:
        embedded = len(body.raw("prompt_embeds")) // _EMBEDDED_BYTES_PER_TOKEN
        return super().size_as_text(body) + BYTES_PER_TOKEN * embedded

    def prompt_is_token_ids(self, body: RequestBody) -> bool:
        return has_token_ids(body.raw("prompt"))
