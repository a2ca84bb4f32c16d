"""A request's prompt as bytes, which is all that we know of it without a tokenizer."""

import re
from dataclasses import dataclass

import msgspec

from proxy_core.api import COMPLETIONS
from proxy_core.body import NULL, RequestBody
from proxy_core.routing.prefixes import HASHED_BYTES, block_hashes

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
_FILE = re.compile(rb'(?:url"\s*+:\s*+"data:|data"\s*+:\s*+")')
# An image is of the order of a thousand tokens, whatever its size in bytes.
_TEXT_BYTES_FOR_A_FILE = 4000


@dataclass(frozen=True, slots=True)
class Prompt:
    path: str
    body: RequestBody

    @property
    def size(self) -> int:
        return sum(map(len, self._parts()))

    @property
    def size_as_text(self) -> int:
        """With each embedded file taken for a page of text."""
        data, size, at = self.body.data, self.size, 0
        if self.path == COMPLETIONS or b"base64" not in data or not self.has_media:
            return size
        while file := _FILE.search(data, at):
            at = max(file.end(), data.find(b'"', file.end()))
            size -= max(0, at - file.end() - _TEXT_BYTES_FOR_A_FILE)
        return max(0, size)

    @property
    def is_token_ids(self) -> bool:
        return self.path == COMPLETIONS and _TOKEN_IDS.match(self.body.raw("prompt")) is not None

    @property
    def has_media(self) -> bool:
        """Or embeddings. Then its size says little of its tokens."""
        body = self.body
        return body.raw("prompt_embeds") != NULL or any(
            _CONTENT_PARTS.search(turns) and _MEDIA.search(turns)
            for turns in (body.raw("messages"), body.raw("input"))
        )

    @property
    def may_be_truncated(self) -> bool:
        body = self.body
        return body.raw("truncate_prompt_tokens") != NULL or body.raw("truncation") == _AUTO

    def hashes(self) -> list[int]:
        scope = b"\0".join([self.path.encode(), *map(self.body.raw, _SCOPE_FIELDS)])
        text = b"".join([memoryview(part)[:HASHED_BYTES] for part in self._parts()])
        return block_hashes(scope, text)

    def ids_after(self, offset: int) -> int:
        return bytes(self.body.raw("prompt")).count(b",", offset) + 1

    def _parts(self) -> list[msgspec.Raw]:
        fields = self.body.fields
        return [fields[name] for name in _TEXT_FIELDS if name in fields]
