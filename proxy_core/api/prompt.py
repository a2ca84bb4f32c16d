"""A request's prompt as bytes, which is all that we know of it without a tokenizer."""

import math

import xxhash

from proxy_core.api.annotations import without_annotations
from proxy_core.api.media import find_media
from proxy_core.api.prompt_list import count_ids
from proxy_core.api.route import Route
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.field_values import is_word, positive_number, whole_number

# The same text has other KV, or must not share it, when one of these differs.
_SCOPE_FIELDS = ("model", "cache_salt", "chat_template", "chat_template_kwargs", "reasoning_effort")
_TRUNCATION_FIELDS = ("truncate_prompt_tokens", "truncation")


class Prompt:
    """The fields of a request that make up its prompt. The body keeps what a search has found."""

    __slots__ = ("body", "is_token_ids", "route")

    def __init__(self, route: Route, body: RequestBody) -> None:
        self.route, self.body = route, body
        self.is_token_ids = route.prompt_is_token_ids(body)

    @property
    def size(self) -> int:
        fields = self.body.fields
        return sum([len(fields[name]) for name in self.route.prompt_fields if name in fields])

    @property
    def size_as_text(self) -> int:
        """The size, with each file counted as a page of text."""
        return self.route.size_as_text(self.body)

    @property
    def most_tokens(self) -> float:
        """How many tokens can be left of it, if the request names a length to cut it to."""
        length = positive_number(self.body, self.route.truncation_field)
        return length * self.route.count_prompts(self.body) if length else math.inf

    @property
    def has_media(self) -> bool:
        """Whether it has media or embeddings. Then its size says little about its tokens."""
        for name in self.route.fields_with_parts:
            if self.body.read(name, find_media).may_be_present:
                return True
        for name in self.route.media_fields:
            if self.body.raw(name) != NULL:
                return True
        return self.body.raw("prompt_embeds") != NULL

    @property
    def may_be_truncated(self) -> bool:
        if (body := self.body).fields.keys().isdisjoint(_TRUNCATION_FIELDS):
            return False
        return body.raw("truncate_prompt_tokens") != NULL or is_word(body, "truncation", "auto")

    @property
    def is_cut_to_fit(self) -> bool:
        """Whether an engine may truncate it to whatever room its context and the reply leave."""
        if not self.may_be_truncated:
            return False
        try:
            length = whole_number(self.body, "truncate_prompt_tokens")
        except ValueError:
            return True
        return (length or 0) < 0 or is_word(self.body, "truncation", "auto")

    @property
    def scope(self) -> bytes:
        """What, besides the text, decides whether two prompts can share KV."""
        digests = [xxhash.xxh3_64_digest(memoryview(self.body.raw(n))) for n in _SCOPE_FIELDS]
        return b"".join([self.route.path.encode(), *digests])

    @property
    def id_count(self) -> int:
        """How many token ids it has, if it is a list of them."""
        return count_ids(self.body.raw(self.route.ids_field))

    def text(self, most: int) -> tuple[bytes, int]:
        """Return at most so many bytes without annotations, and the size of them all."""
        fields, room, rest = self.body.fields, most, 0
        pieces: list[bytes | memoryview] = []
        for name in filter(fields.__contains__, self.route.prompt_fields):
            field = memoryview(fields[name])[:room]
            room, rest = room - len(field), rest + len(fields[name]) - len(field)
            pieces += without_annotations(field, name in self.route.billing_header_fields)
        text = b"".join(pieces)
        return text, len(text) + rest
