"""Embeddings, scores and the like, which run a model over a prompt and generate nothing."""

import msgspec

from proxy_core.api.events import Payload, Usage
from proxy_core.api.route import Route, count_in
from proxy_core.http.body import NULL, RequestBody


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

    def token_limit(self, body: RequestBody) -> float:
        return 1

    def prompt_tokens(self, usage: Usage) -> int:
        names = ("prompt_tokens", "total_tokens", "input_tokens")
        return next(filter(None, (count_in(usage, name) for name in names)), 0)
