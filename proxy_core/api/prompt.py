"""A request's prompt as bytes, which is all that we know of it without a tokenizer."""

import re
from dataclasses import dataclass

import msgspec
import xxhash

from proxy_core.api.billing_header import end_of_billing_header
from proxy_core.api.media import find_media
from proxy_core.api.route import Route
from proxy_core.http.body import NULL, RequestBody

# In the order in which chat templates render them, so that a longer conversation extends the text.
_TEXT_FIELDS = ("system", "instructions", "tools", "documents", "prompt", "messages", "input")
# The same text has other KV, or must not share it, when one of these differs.
_SCOPE_FIELDS = ("model", "cache_salt", "chat_template", "chat_template_kwargs")
_AUTO = msgspec.Raw(b'"auto"')
_BASE64 = re.compile(b"base64")
_CONVERSATIONS = ("messages", "input")
# Beyond this many bytes, token ids are taken to be as long as those before.
_COUNTED_BYTES = 2**21

_Part = msgspec.Raw | bytes | memoryview


@dataclass(frozen=True, slots=True)
class Prompt:
    """The fields of a request that make up its prompt."""

    route: Route
    body: RequestBody

    @property
    def size(self) -> int:
        return sum(map(len, self._parts()))

    @property
    def size_as_text(self) -> int:
        """The size, with each embedded file counted as a page of text."""
        size, body = self.size, self.body
        for name in _CONVERSATIONS:
            # Most conversations embed nothing, and this is the cheapest way to see that.
            if body.read(name, _says_base64):
                size -= body.read(name, find_media).excess_bytes
        return size

    @property
    def is_token_ids(self) -> bool:
        return self.route.prompt_is_token_ids(self.body)

    @property
    def has_media(self) -> bool:
        """Whether it has media or embeddings. Then its size says little about its tokens."""
        body = self.body
        return body.raw("prompt_embeds") != NULL or any(
            body.read(name, find_media).may_be_present for name in _CONVERSATIONS
        )

    @property
    def may_be_truncated(self) -> bool:
        body = self.body
        return body.raw("truncate_prompt_tokens") != NULL or body.raw("truncation") == _AUTO

    @property
    def scope(self) -> bytes:
        """What, besides the text, decides whether two prompts can share KV."""
        digests = (self.body.read(name, _digest) for name in _SCOPE_FIELDS)
        return b"".join([self.route.path.encode(), *digests])

    def text(self, most_of_each_field: int) -> bytes:
        return b"".join([memoryview(part)[:most_of_each_field] for part in self._parts()])

    def ids_after(self, offset: int) -> int:
        """Count the token ids of a prompt that is a list of them, from this byte on."""
        rest = memoryview(self.body.raw("prompt"))[offset:]
        counted = bytes(rest[:_COUNTED_BYTES])
        return counted.count(b",") * len(rest) // max(1, len(counted)) + 1

    def _parts(self) -> list[_Part]:
        fields = self.body.fields
        parts: list[_Part] = [fields[name] for name in _TEXT_FIELDS if name in fields]
        # `system` is the first of the parts.
        if "system" in fields and (end := self.body.read("system", end_of_billing_header)):
            parts[:1] = b"[", memoryview(fields["system"])[end:]
        return parts


def _says_base64(turns: msgspec.Raw) -> bool:
    return _BASE64.search(turns) is not None


def _digest(value: msgspec.Raw) -> bytes:
    return xxhash.xxh3_64_digest(memoryview(value))
