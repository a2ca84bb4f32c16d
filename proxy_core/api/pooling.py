"""Embeddings, scores and the like, which run a model over a prompt and generate nothing."""

from collections.abc import Sequence

import msgspec

from proxy_core.api.events import Payload, Usage
from proxy_core.api.media import BYTES_PER_TOKEN, TEXT_BYTES_FOR_A_FILE, excess_bytes
from proxy_core.api.prompt_list import count_ids, count_inputs, has_token_ids, prompts_in
from proxy_core.api.route import Route, count_in
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.field_values import positive_number

_QUERIES = ("query", "queries", "text_1", "data_1")
_DOCUMENTS = ("documents", "items", "text_2", "data_2")


class _Meta(msgspec.Struct):
    billed_units: msgspec.Raw = NULL


class _Reply(Payload):
    meta: _Meta | None = None  # Cohere's APIs have the usage here

    def usage_value(self) -> msgspec.Raw:
        return self.meta.billed_units if self.meta and self.usage == NULL else self.usage


class Pooling(Route):
    """One engine serves the whole request, so there is no hand-off."""

    runs_model = True
    payload = _Reply
    prompt_fields: Sequence[str] = ("input", "messages")
    fields_with_parts = prompt_fields

    def token_limit(self, body: RequestBody) -> float:
        return 1

    def count_prompts(self, body: RequestBody) -> int:
        # A list of turns is one conversation.
        return max(1, *(len(body.read(name, prompts_in)) for name in self.prompt_fields))

    def size_as_text(self, body: RequestBody) -> int:
        # A plugin's `data` is a file of some kind.
        size = min(len(body.fields.get("data", b"")), TEXT_BYTES_FOR_A_FILE)
        return size + _size_as_text(body, self.prompt_fields)

    def prompt_tokens(self, usage: Usage) -> int:
        names = ("prompt_tokens", "total_tokens", "input_tokens")
        return next(filter(None, (count_in(usage, name) for name in names)), 0)


class CohereEmbed(Pooling):
    """Cohere's /v2/embed."""

    prompt_fields, fields_with_parts = ("texts", "inputs"), ("inputs",)
    truncation_field = "max_tokens"

    def count_prompts(self, body: RequestBody) -> int:
        return _count(body, (*self.prompt_fields, "images"))

    def size_as_text(self, body: RequestBody) -> int:
        pictures = TEXT_BYTES_FOR_A_FILE * body.read("images", count_inputs)
        return pictures + _size_as_text(body, self.prompt_fields)


class Scoring(Pooling):
    """Scores and reranks. Each prompt is a pair of a query and a document."""

    prompt_fields = fields_with_parts = (*_QUERIES, *_DOCUMENTS)

    def count_prompts(self, body: RequestBody) -> int:
        return _count(body, _DOCUMENTS)

    def size_as_text(self, body: RequestBody) -> int:
        pairs = self.count_prompts(body)
        queries, documents = _size_as_text(body, _QUERIES), _size_as_text(body, _DOCUMENTS)
        if _count(body, _QUERIES) == 1:
            queries *= pairs
        if most := positive_number(body, "max_tokens_per_query"):
            queries = min(queries, pairs * most * BYTES_PER_TOKEN)
        if most := positive_number(body, "max_tokens_per_doc"):
            documents = min(documents, pairs * most * BYTES_PER_TOKEN)
        return queries + documents + pairs * len(body.fields.get("instruction", b""))


def _count(body: RequestBody, names: Sequence[str]) -> int:
    return max([1, *(body.read(name, count_inputs) for name in names if name in body.fields)])


def _size_as_text(body: RequestBody, names: Sequence[str]) -> int:
    size = 0
    for name in filter(body.fields.__contains__, names):
        if has_token_ids(field := body.fields[name]):
            size += BYTES_PER_TOKEN * count_ids(field)
        else:
            size += len(field) - excess_bytes(body, name)
    return size
