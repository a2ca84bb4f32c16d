"""A request's prompt as bytes, which is all that we know of it without a tokenizer."""

import re
from dataclasses import dataclass

import msgspec
import xxhash

from proxy_core.api import COMPLETIONS
from proxy_core.api.media import find_media
from proxy_core.http.body import NULL, RequestBody
from proxy_core.scheduling.prefixes import HASHED_BYTES, block_hashes

# In the order in which chat templates render them, so that a longer conversation extends the text.
_TEXT_FIELDS = ("system", "instructions", "tools", "documents", "prompt", "messages", "input")
# The same text has other KV, or must not share it, when one of these differs.
_SCOPE_FIELDS = ("model", "cache_salt", "chat_template", "chat_template_kwargs")
_AUTO = msgspec.Raw(b'"auto"')
_TOKEN_IDS = re.compile(rb"[\[\s]{1,256}+\d")
_BASE64 = re.compile(b"base64")
_CONVERSATIONS = ("messages", "input")
# Beyond this many bytes, token ids are taken to be as long as those before.
_COUNTED_BYTES = 2**21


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
        size, body = self.size, self.body
        for name in _CONVERSATIONS:
            # Most conversations embed nothing, and this is the cheapest way to see that.
            if body.read(name, _says_base64):
                size -= body.read(name, find_media).excess_bytes
        return size

    @property
    def is_token_ids(self) -> bool:
        return self.path == COMPLETIONS and _TOKEN_IDS.match(self.body.raw("prompt")) is not None

    @property
    def has_media(self) -> bool:
        """Or embeddings. Then its size says little of its tokens."""
        body = self.body
        return body.raw("prompt_embeds") != NULL or any(
            body.read(name, find_media).may_be_present for name in _CONVERSATIONS
        )

    @property
    def may_be_truncated(self) -> bool:
        body = self.body
        return body.raw("truncate_prompt_tokens") != NULL or body.raw("truncation") == _AUTO

    def hashes(self) -> list[int]:
        digests = (self.body.read(name, _digest) for name in _SCOPE_FIELDS)
        scope = b"".join([self.path.encode(), *digests])
        text = b"".join([memoryview(part)[:HASHED_BYTES] for part in self._parts()])
        return block_hashes(scope, text)

    def ids_after(self, offset: int) -> int:
        rest = memoryview(self.body.raw("prompt"))[offset:]
        counted = bytes(rest[:_COUNTED_BYTES])
        return counted.count(b",") * len(rest) // max(1, len(counted)) + 1

    def _parts(self) -> list[msgspec.Raw]:
        fields = self.body.fields
        return [fields[name] for name in _TEXT_FIELDS if name in fields]


def _says_base64(turns: msgspec.Raw) -> bool:
    return _BASE64.search(turns) is not None


def _digest(value: msgspec.Raw) -> bytes:
    return xxhash.xxh3_64_digest(memoryview(value))
