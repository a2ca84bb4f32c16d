"""The routes that run only the tokenizer."""

from collections.abc import Callable

from engine_sim.api import validation
from engine_sim.api.shapes import Json
from engine_sim.api.validation import Route
from engine_sim.config import Config
from engine_sim.language import detokenize


def _tokenize(body: Json, config: Config) -> Json:
    tokens = validation.read_prompts(body, Route.CHAT if "messages" in body else Route.COMPLETIONS)
    return {
        "count": len(tokens[0]),
        "max_model_len": config.max_model_len,
        "tokens": tokens[0],
        "token_strs": None,
    }


def _detokenize(body: Json, config: Config) -> Json:
    [tokens, *_] = validation.read_prompts({"prompt": body.get("tokens")}, Route.COMPLETIONS)
    return {"prompt": detokenize(tokens)}


def _count_tokens(body: Json, config: Config) -> Json:
    return {"input_tokens": len(validation.read_prompts(body, Route.MESSAGES)[0])}


ANSWERS: dict[str, Callable[[Json, Config], Json]] = {
    "/tokenize": _tokenize,
    "/detokenize": _detokenize,
    "/v1/messages/count_tokens": _count_tokens,
}


def answer(path: str, data: bytes, config: Config) -> Json:
    body = validation.read_object(data)
    validation.check_model(body, config.model)
    return ANSWERS[path](body, config)
