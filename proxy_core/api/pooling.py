"""Embeddings, scores and the like, which run a model over a prompt and generate nothing."""

from proxy_core.api.route import Route
from proxy_core.http.body import RequestBody


class Pooling(Route):
    """One engine serves the whole request, so there is no hand-off."""

    runs_model = True

    def token_limit(self, body: RequestBody) -> float:
        return 1
