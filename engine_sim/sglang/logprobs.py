"""The logprobs of /generate. Each depends only on a token and its position."""

from engine_sim.api.fields import field
from engine_sim.api.shapes import Json


def logprobs(
    body: Json, prompt: list[int], output: list[int], start: int, is_decoder: bool
) -> Json:
    """Return those from the output's token `start` on. A decoder has none of the prompt's."""
    if body.get("return_logprob") is not True:
        return {}
    tokens, first = [*prompt, *output], field(body, "logprob_start_len", int, -1)
    sides = {
        "input": range(0) if is_decoder or first < 0 else range(first, len(prompt)),
        "output": range(len(prompt) + start, len(tokens)),
    }
    said: Json = {"output_token_logprobs_length": len(output)}
    for side, places in sides.items():
        said[f"{side}_token_logprobs"] = [_entry(tokens[at], at) for at in places]
        if top := field(body, "top_logprobs_num", int, 0):
            rows = [[_entry(tokens[at] + rank, at) for rank in range(top)] for at in places]
            said[f"{side}_top_logprobs"] = rows
    return said


def _entry(token: int, position: int) -> list[float | None]:
    return [-(1 + (token + position) % 64) / 16, token, None]
