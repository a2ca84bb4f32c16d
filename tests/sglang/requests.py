"""What the tests ask of the taught model."""

from tests.support.agents import put_together
from tests.support.chats import Seen
from tests.support.replies import question
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES

GENERATE = "/generate"
APIS = [COMPLETIONS, CHAT, MESSAGES, RESPONSES, GENERATE]
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}, "unit": {"type": "string"}}}
ANSWER = question(CHAT, "Tell me about Lima.", 80, model="smol") | USAGE
CALL = question(CHAT, "What is the weather in Lima?", 80, model="smol") | USAGE
CALL["tools"] = [{"type": "function", "function": {"name": "get_weather", "parameters": _CITY}}]
COUNTING = question(COMPLETIONS, "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11,", 60, model="smol") | USAGE


def ask(path, text, limit, stream=False):
    if path != GENERATE:
        return question(path, text, limit, stream, "smol")
    sampling = {"max_new_tokens": limit, "temperature": 0}
    return {"text": text, "sampling_params": sampling, "stream": stream, "return_logprob": True}


def output_of(answer):
    """Return the reasoning and the text of a whole answer, or on /generate its text and its ids."""
    assert answer.status == 200, answer.body
    if b'"meta_info"' in answer.body:
        last = answer.events[-2] if answer.streamed else answer.json
        with_logprobs = [one[1] for one in last["meta_info"]["output_token_logprobs"]]
        assert with_logprobs == last["output_ids"]
        return last["text"], last["output_ids"], last["meta_info"]["prompt_tokens"]
    if answer.streamed and answer.body.startswith(b"event:"):
        return put_together(answer)[:2]
    if answer.streamed:
        seen = Seen(answer)
        return seen.reasoning, seen.content
    return list(_texts_in(answer.json))


def _texts_in(value):
    for key, one in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(one, dict | list):
            yield from _texts_in(one)
        elif one and key in ("text", "thinking", "content", "reasoning_content"):
            yield one
