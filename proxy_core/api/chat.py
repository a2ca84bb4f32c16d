"""OpenAI's /v1/chat/completions."""

from typing import Any

from proxy_core.api.choices import ChoicesRoute
from proxy_core.vllm.requests import chat_prompt_fields
from proxy_core.vllm.token_ids import CHAT_TOKEN


class Chat(ChoicesRoute):
    """Its prompt is rendered from `messages`, and its output may pass through parsers."""

    limit_fields = ("max_completion_tokens", "max_tokens")
    token_shape = CHAT_TOKEN
    has_parsers = True

    def prompt_fields(self, token_ids: list[int]) -> dict[str, Any]:
        return chat_prompt_fields(token_ids)
