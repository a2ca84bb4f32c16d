"""OpenAI's /v1/chat/completions."""

from proxy_core.api.choices import ChoicesRoute
from proxy_core.api.route import Route


class Chat(ChoicesRoute):
    """Its prompt is rendered from `messages`, and its output may pass through parsers."""

    prompt_fields, fields_with_parts = ("tools", "documents", "messages"), ("messages",)
    limit_fields = ("max_completion_tokens", "max_tokens")
    has_parsers = True


class Derender(Route):
    """vLLM's route that turns token ids into a chat's events. A resume inside a call needs it."""

    is_public = False


class AbortRequest(Route):
    """SGLang's route that ends a request, whose stream then gives its token ids."""

    is_public = False
    follows_request = True
