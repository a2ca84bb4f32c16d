"""The routes that run only the tokenizer."""

from collections.abc import Callable

from engine_sim.api import validation
from engine_sim.api.features import read_features
from engine_sim.api.fields import Route
from engine_sim.api.shapes import Json
from engine_sim.api.versions import VERSIONS
from engine_sim.config import Config
from engine_sim.language import detokenize


def _prompt(body: Json, route: Route, config: Config) -> list[int]:
    body = validation.converted(body, route, VERSIONS[config.version])
    return validation.read_prompts(body, route, read_features(body, route, config.parser))[0]


def _tokenize(body: Json, config: Config) -> Json:
    tokens = _prompt(body, Route.CHAT if "messages" in body else Route.COMPLETIONS, config)
    return {
        "count": len(tokens),
        "max_model_len": config.max_model_len,
        "tokens": tokens,
        "token_strs": None,
    }


def _detokenize(body: Json, config: Config) -> Json:
    [tokens, *_] = validation.read_prompt_list({"prompt": body.get("tokens")})
    return {"prompt": detokenize(tokens)}


def info(config: Config) -> Json:
    """Like vLLM, it repeats the arguments with which the tokenizer was loaded."""
    return {
        "tokenizer_class": "SimulatedTokenizer",
        "model_max_length": config.max_model_len,
        "name_or_path": config.weights,
        "tokenizer_file": f"/models/{config.weights}/tokenizer.json",
    }


def _count_tokens(body: Json, config: Config) -> Json:
    return {"input_tokens": len(_prompt(body, Route.MESSAGES, config))}


ANSWERS: dict[str, Callable[[Json, Config], Json]] = {
    "/tokenize": _tokenize,
    "/detokenize": _detokenize,
    "/v1/messages/count_tokens": _count_tokens,
}


def answer(path: str, data: bytes, config: Config) -> Json:
    body = validation.read_object(data)
    validation.check_model(body, config)
    return ANSWERS[path](body, config)
