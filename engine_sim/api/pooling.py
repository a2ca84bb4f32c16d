"""The replies of a pooling model, which embeds texts and scores them by their embeddings."""

import base64
import math
import random
import struct
import time

from engine_sim.api.features import read_features
from engine_sim.api.fields import Refusal, Route, field, schema_error
from engine_sim.api.shapes import Json
from engine_sim.api.validation import check_model, read_prompt_list, read_prompts, read_salt
from engine_sim.api.versions import VERSIONS
from engine_sim.config import Config
from engine_sim.language import tokenize

_DIMENSIONS = 8
# Each route's prefix of reply ids, and the `object` and the field of each of its vectors.
_VECTORS = {
    "/v1/embeddings": ("embd", "embedding", "embedding"),
    "/pooling": ("pooling", "pooling", "data"),
}
_SCORES = ("/score", "/v1/score")
_PAIR_FIELDS = (
    ("queries", "documents"),
    ("queries", "items"),
    ("data_1", "data_2"),
    ("text_1", "text_2"),
)
PATHS = (*_VECTORS, *_SCORES, "/rerank", "/v1/rerank", "/v2/rerank")


def answer(path: str, body: Json, request_id: str, config: Config) -> Json:
    read_salt(body, VERSIONS[config.version])
    model = check_model(body, config)
    if path in _VECTORS:
        prefix, kind, name = _VECTORS[path]
        prompts = _read_input(body)
        tokens = _count(prompts, config)
        data: list[Json] = [
            {"index": index, "object": kind, name: _encoded(_embed(prompt), body)}
            for index, prompt in enumerate(prompts)
        ]
        return _listing(f"{prefix}-{request_id}", model, data, tokens)
    texts = _read_pairs(body, _PAIR_FIELDS if path in _SCORES else (("query", "documents"),))
    pairs = [(tokenize(query), tokenize(document)) for query, document in texts]
    tokens = _count([prompt for pair in pairs for prompt in pair], config)
    scores = [_similarity(*pair) for pair in pairs]
    if path in _SCORES:
        data = [{"index": i, "object": "score", "score": score} for i, score in enumerate(scores)]
        return _listing(f"score-{request_id}", model, data, tokens)
    best_first = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    return {
        "id": f"score-{request_id}",
        "model": model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "results": [
            {
                "index": index,
                "document": {"text": texts[index][1], "multi_modal": None},
                "relevance_score": scores[index],
            }
            for index in best_first[: field(body, "top_n", int, 0) or None]
        ],
    }


def _listing(reply_id: str, model: str, data: list[Json], tokens: int) -> Json:
    return {
        "id": reply_id,
        "object": "list",
        "created": int(time.time()),
        "model": model,
        "data": data,
        "usage": {
            "prompt_tokens": tokens,
            "total_tokens": tokens,
            "completion_tokens": 0,
            "prompt_tokens_details": None,
            "completion_tokens_details": None,
        },
    }


def _read_input(body: Json) -> list[list[int]]:
    if "messages" in body:
        return read_prompts(body, Route.CHAT, read_features(body, Route.CHAT, ""))
    if body.get("input") is None:
        raise schema_error("body.input", "Field required")
    return read_prompt_list({"prompt": body["input"]})


def _read_pairs(body: Json, spellings: tuple[tuple[str, str], ...]) -> list[tuple[str, str]]:
    names = next((pair for pair in spellings if body.keys() >= set(pair)), spellings[0])
    queries, documents = (_read_texts(body, name) for name in names)
    if len(queries) not in (1, len(documents)):
        raise Refusal("Input lengths must be either 1:1, 1:N or N:N")
    if not (queries and documents):
        raise Refusal("At least one text element must be given")
    return list(zip(queries * len(documents), documents, strict=False))


def _read_texts(body: Json, name: str) -> list[str]:
    if name not in body:
        raise schema_error(f"body.{name}", "Field required")
    texts = body[name] if isinstance(body[name], list) else [body[name]]
    if not all(isinstance(text, str) for text in texts):
        raise schema_error(f"body.{name}", "Input should be a valid string")
    return list(texts)


def _count(prompts: list[list[int]], config: Config) -> int:
    if (longest := max(map(len, prompts), default=0)) > config.max_model_len:
        raise Refusal(
            f"This model's maximum context length is {config.max_model_len} tokens. However, your "
            f"prompt contains {longest} input tokens.",
            "input_tokens",
        )
    return sum(map(len, prompts))


def _embed(prompt: list[int]) -> list[float]:
    rng = random.Random(str(prompt))
    vector = [rng.uniform(-1, 1) for _ in range(_DIMENSIONS)]
    length = math.hypot(*vector)
    return [value / length for value in vector]


def _similarity(query: list[int], document: list[int]) -> float:
    return sum(a * b for a, b in zip(_embed(query), _embed(document), strict=True))


def _encoded(vector: list[float], body: Json) -> list[float] | str:
    packed = struct.pack(f"{_DIMENSIONS}f", *vector)
    if field(body, "encoding_format", str, "float") == "base64":
        return base64.b64encode(packed).decode()
    return list(struct.unpack(f"{_DIMENSIONS}f", packed))
