"""The API routes that the proxies carry. Each is described in one file of this package."""

from proxy_core.api.chat import Chat, Derender
from proxy_core.api.completions import Completions
from proxy_core.api.messages import CountTokens, Messages
from proxy_core.api.pooling import Pooling
from proxy_core.api.responses import Responses
from proxy_core.api.route import Route

COMPLETIONS = Completions("/v1/completions")
CHAT = Chat("/v1/chat/completions")
RESPONSES = Responses("/v1/responses")
MESSAGES = Messages("/v1/messages")
TOKENIZE = Route("/tokenize")
DETOKENIZE = Route("/detokenize")
COUNT_TOKENS = CountTokens("/v1/messages/count_tokens")
DERENDER = Derender("/v1/chat/completions/derender")
EMBEDDINGS = Pooling("/v1/embeddings")
SCORE = Pooling("/v1/score")
POOLING = Pooling("/pooling")
_OTHER_POOLING = (
    *("/v2/embed", "/classify", "/score", "/generative_scoring"),
    *("/rerank", "/v1/rerank", "/v2/rerank"),
)

ROUTES = {
    route.path: route
    for route in (
        *(COMPLETIONS, CHAT, RESPONSES, MESSAGES),
        *(TOKENIZE, DETOKENIZE, COUNT_TOKENS, DERENDER),
        *(EMBEDDINGS, SCORE, POOLING, *map(Pooling, _OTHER_POOLING)),
    )
}


def nearest_route(path: str) -> Route:
    """Return the route in whose shape a request for any path is refused."""
    return next((route for route in ROUTES.values() if path.startswith(route.path)), COMPLETIONS)
