"""The API routes that the proxies carry. Each is described in one file of this package."""

from proxy_core.api.chat import AbortRequest, Chat, Derender
from proxy_core.api.completions import Completions
from proxy_core.api.generate import Generate
from proxy_core.api.messages import CountTokens, Messages, Render
from proxy_core.api.native import Native
from proxy_core.api.pooling import CohereEmbed, Pooling, Scoring
from proxy_core.api.responses import Responses
from proxy_core.api.route import Route

_ONE_TURN: dict[str, object] = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
_ONE_ID: dict[str, object] = {"token_ids": [41], "sampling_params": {"max_tokens": 1}}
_ONE_NEW_ID: dict[str, object] = {"input_ids": [41], "sampling_params": {"max_new_tokens": 1}}
_TEXT: dict[str, object] = {"input": "a"}
_PAIR: dict[str, object] = {"text_1": "a", "text_2": "b"}
_DOCUMENTS: dict[str, object] = {"query": "a", "documents": ["b"]}
_ITEMS: dict[str, object] = {"query": "a", "items": ["b"], "label_token_ids": [41]}

COMPLETIONS = Completions("/v1/completions", {"prompt": "a", "max_tokens": 1})
CHAT = Chat("/v1/chat/completions", _ONE_TURN)
RESPONSES = Responses("/v1/responses", _TEXT | {"max_output_tokens": 1, "store": False})
MESSAGES = Messages("/v1/messages", _ONE_TURN)
GENERATE = Generate("/inference/v1/generate", _ONE_ID)
NATIVE = Native("/generate", _ONE_NEW_ID)
TOKENIZE = Route("/tokenize")
DETOKENIZE = Route("/detokenize")
COUNT_TOKENS = CountTokens("/v1/messages/count_tokens")
RENDER_MESSAGES = Render("/v1/messages/render")
DERENDER = Derender("/v1/chat/completions/derender")
ABORT_REQUEST = AbortRequest("/abort_request")
EMBEDDINGS = Pooling("/v1/embeddings", _TEXT)
SCORE = Scoring("/v1/score", _PAIR)
POOLING = Pooling("/pooling", _TEXT)
EMBED_V2 = CohereEmbed("/v2/embed", {"texts": ["a"]})
GENERATIVE_SCORING = Scoring("/generative_scoring", _ITEMS)
_OTHER_POOLING = (
    Pooling("/classify", _TEXT),
    Scoring("/score", _PAIR),
    GENERATIVE_SCORING,
    *(Scoring(path, _DOCUMENTS) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
)

ROUTES = {
    route.path: route
    for route in (
        *(COMPLETIONS, CHAT, RESPONSES, MESSAGES, GENERATE, NATIVE),
        *(TOKENIZE, DETOKENIZE, COUNT_TOKENS, RENDER_MESSAGES, DERENDER, ABORT_REQUEST),
        *(EMBEDDINGS, SCORE, POOLING, EMBED_V2, *_OTHER_POOLING),
    )
}


def nearest_route(path: str) -> Route:
    """Return the route in whose shape a request for any path is refused."""
    return next((route for route in ROUTES.values() if path.startswith(route.path)), COMPLETIONS)
