"""A request's prompt as bytes, which is all that we know of it without a tokenizer."""

import re
from dataclasses import dataclass

import msgspec
import xxhash

from proxy_core.api.annotations import without_billing_header, without_cache_control
from proxy_core.api.media import find_media
from proxy_core.api.route import Route
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.field_values import is_word, whole_number

# In the order in which chat templates render them, so that a longer conversation extends the text.
_TEXT_FIELDS = ("system", "instructions", "tools", "documents", "prompt", "messages", "input")
# The same text has other KV, or must not share it, when one of these differs.
_SCOPE_FIELDS = ("model", "cache_salt", "chat_template", "chat_template_kwargs", "reasoning_effort")
# A file that matters has thousands of bytes of base64, so a look at every 1,900th byte finds it.
_FILE = re.compile(rb"(?:.{1900})*?[\w+/\\-]{100}", re.DOTALL)
_CONVERSATIONS = ("messages", "input")
# Beyond this many bytes, token ids are taken to be as long as those before.
_COUNTED_BYTES = 2**21


@dataclass(frozen=True, slots=True)
class Prompt:
    """The fields of a request that make up its prompt."""

    route: Route
    body: RequestBody

    @property
    def size(self) -> int:
        fields = self.body.fields
        return sum([len(fields[name]) for name in _TEXT_FIELDS if name in fields])

    @property
    def size_as_text(self) -> int:
        """The size, with each embedded file counted as a page of text."""
        size, body = self.size, self.body
        for name in _CONVERSATIONS:
            # Most conversations embed nothing, and this is the cheapest way to see that.
            if body.read(name, _may_embed_a_file):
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
        return body.raw("truncate_prompt_tokens") != NULL or is_word(body, "truncation", "auto")

    @property
    def is_cut_to_fit(self) -> bool:
        """Whether an engine may truncate it to whatever room its context and the reply leave."""
        try:
            length = whole_number(self.body, "truncate_prompt_tokens")
        except ValueError:
            return True
        return (length or 0) < 0 or is_word(self.body, "truncation", "auto")

    @property
    def scope(self) -> bytes:
        """What, besides the text, decides whether two prompts can share KV."""
        digests = (self.body.read(name, _digest) for name in _SCOPE_FIELDS)
        return b"".join([self.route.path.encode(), *digests])

    @property
    def id_count(self) -> int:
        """How many token ids it has, if it is a list of them."""
        ids = memoryview(self.body.raw("prompt"))
        counted = bytes(ids[:_COUNTED_BYTES])
        return counted.count(b",") * len(ids) // max(1, len(counted)) + 1

    def text(self, most: int) -> tuple[bytes, int]:
        """Return at most so many bytes without the client's own marks, and the size of them all."""
        fields, room, rest = self.body.fields, most, 0
        pieces: list[memoryview] = []
        for name in filter(fields.__contains__, _TEXT_FIELDS):
            field = memoryview(fields[name])[:room]
            room, rest = room - len(field), rest + len(fields[name]) - len(field)
            has_header = name in self.route.billing_header_fields
            pieces += without_billing_header(field) if has_header else [field]
        text = without_cache_control(b"".join(pieces))
        return text, len(text) + rest


def _may_embed_a_file(turns: msgspec.Raw) -> bool:
    return _FILE.match(turns) is not None


def _digest(value: msgspec.Raw) -> bytes:
    return xxhash.xxh3_64_digest(memoryview(value))
