"""OpenAI's /v1/completions."""

import re

from proxy_core.api.choices import ChoicesRoute
from proxy_core.api.prompt_list import prompts_in
from proxy_core.http.body import RequestBody

_TOKEN_IDS = re.compile(rb"[\[\s]{1,256}+\d")


class Completions(ChoicesRoute):
    """Its `prompt` is a text, a list of token ids, or a list of either."""

    default_limit = 16

    def count_prompts(self, body: RequestBody) -> int:
        return len(body.read("prompt", prompts_in))

    def prompt_is_token_ids(self, body: RequestBody) -> bool:
        return _TOKEN_IDS.match(body.raw("prompt")) is not None
