"""Embeddings, scores and the like, which run a model over a prompt and generate nothing."""

import msgspec

from proxy_core.api.route import Route, Usage, count_in
from proxy_core.http.body import RequestBody


class _Meta(msgspec.Struct):
    billed_units: Usage = {}


class _CohereReply(msgspec.Struct):
    meta: _Meta


class Pooling(Route):
    """One engine serves the whole request, so there is no hand-off."""

    runs_model = True

    def __init__(
        self, path: str, smallest_request: dict[str, object], salt_since: float = 26
    ) -> None:
        super().__init__(path, smallest_request)
        self.has_salt_since = salt_since

    def token_limit(self, body: RequestBody) -> float:
        return 1

    def usage_in(self, payload: bytes) -> tuple[Usage, bool]:
        if usage := super().usage_in(payload)[0]:
            return usage, False
        try:
            return msgspec.json.decode(payload, type=_CohereReply).meta.billed_units, False
        except (ValueError, RecursionError):
            return {}, False

    def prompt_tokens(self, usage: Usage) -> int:
        names = ("prompt_tokens", "total_tokens", "input_tokens")
        return next(filter(None, (count_in(usage, name) for name in names)), 0)
