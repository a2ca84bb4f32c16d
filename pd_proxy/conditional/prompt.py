"""A request's prompt as bytes, which is all that we know of it without a tokenizer."""

import re
from dataclasses import dataclass

import msgspec

from proxy_core.api import COMPLETIONS
from proxy_core.body import NULL, RequestBody

# In the order in which chat templates render them, so that a longer conversation extends the text.
_TEXT_FIELDS = ("system", "instructions", "tools", "documents", "prompt", "messages", "input")
# The same text has other KV, or must not share it, when one of these differs.
_SCOPE_FIELDS = ("model", "cache_salt", "chat_template", "chat_template_kwargs")
_AUTO = msgspec.Raw(b'"auto"')
_TOKEN_IDS = re.compile(rb"[\[\s]+\d")
# In a JSON string these quotes would be escaped, so only a real key matches.
_MEDIA = re.compile(
    rb'"(?:(?:image|audio|video|file)_(?:url|embeds|data|id)|input_audio|source)"\s*:\s*["{\[]'
)
_CONTENT_PARTS = re.compile(rb'"(?:content|output)"\s*:\s*\[')


@dataclass(frozen=True, slots=True)
class Prompt:
    scope: bytes
    text: bytes
    is_token_ids: bool
    may_be_truncated: bool

    @classmethod
    def of(cls, path: str, body: RequestBody) -> "Prompt | None":
        """None for a prompt whose size says nothing of its tokens: media, or embeddings."""
        text = b"".join(body.fields[name] for name in _TEXT_FIELDS if name in body.fields)
        if body.raw("prompt_embeds") != NULL or _has_media(body):
            return None
        scope = b"\0".join([path.encode(), *(body.raw(name) for name in _SCOPE_FIELDS)])
        is_token_ids = path == COMPLETIONS and _TOKEN_IDS.match(text) is not None
        truncated = body.raw("truncate_prompt_tokens") != NULL or body.raw("truncation") == _AUTO
        return cls(scope, text, is_token_ids, truncated)

    def ids_after(self, offset: int) -> int:
        return self.text.count(b",", offset) + 1


def _has_media(body: RequestBody) -> bool:
    turns = (body.raw("messages"), body.raw("input"))
    return any(_CONTENT_PARTS.search(field) and _MEDIA.search(field) for field in turns)
