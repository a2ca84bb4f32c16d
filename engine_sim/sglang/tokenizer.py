"""SGLang's routes that run only the tokenizer."""

from collections.abc import Callable

from engine_sim.api import tokenizer
from engine_sim.api.fields import Route, field
from engine_sim.api.shapes import Json
from engine_sim.api.validation import read_prompt_list
from engine_sim.config import Config
from engine_sim.language import detokenize
from engine_sim.sglang.request import restated
from engine_sim.vocabulary import SPECIAL_IDS


def _tokenize(body: Json, config: Config) -> Json:
    route = Route.CHAT if "messages" in body else Route.COMPLETIONS
    answer = tokenizer.ANSWERS["/tokenize"](restated(body, route, config), config)
    return {name: answer[name] for name in ("tokens", "count", "max_model_len")}


def _detokenize(body: Json, config: Config) -> Json:
    if not (tokens := field(body, "tokens", list, [])):
        return {"text": ""}
    skipped = SPECIAL_IDS if field(body, "skip_special_tokens", bool, True) else ()
    texts = [
        detokenize([token for token in one if token not in skipped])
        for one in read_prompt_list({"prompt": tokens})
    ]
    return {"text": texts if isinstance(tokens[0], list) else texts[0]}


_COUNT_TOKENS = "/v1/messages/count_tokens"
ANSWERS: dict[str, Callable[[Json, Config], Json]] = {
    **dict.fromkeys(("/tokenize", "/v1/tokenize"), _tokenize),
    **dict.fromkeys(("/detokenize", "/v1/detokenize"), _detokenize),
    _COUNT_TOKENS: tokenizer.ANSWERS[_COUNT_TOKENS],
}
