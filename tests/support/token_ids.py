"""Build requests for /inference/v1/generate, and read its replies."""

from engine_sim import language
from tests.support.replies import words

GENERATE = "/inference/v1/generate"
PROMPT = language.tokenize(words(40))


def ask_ids(ids=PROMPT, stream=False, model="simulated", **sampling):
    """Build the body of a greedy request."""
    params = {"max_tokens": 8, "temperature": 0} | sampling
    body = {"model": model, "token_ids": ids, "sampling_params": params, "stream": stream}
    return body | ({"stream_options": {"include_usage": True}} if stream else {})


def right_ids(ids=PROMPT, count=8):
    """Return the ids with which a simulated engine continues these."""
    return list(language.continuation(ids, count, 0))


def pieces(answer):
    """Return a whole stream's events, or the one reply."""
    assert answer.status == 200, answer.body
    if not answer.streamed:
        return [answer.json]
    *events, last = answer.events
    assert last == "[DONE]", last
    return events


def choices_in(answer):
    """Return each choice as a reply that is not streamed would have it."""
    by_index = {}
    for choice in (choice for piece in pieces(answer) for choice in piece["choices"]):
        so_far = by_index.get(choice["index"], {"token_ids": [], "logprobs": []})
        by_index[choice["index"]] = choice | {
            "token_ids": so_far["token_ids"] + choice["token_ids"],
            "logprobs": so_far["logprobs"] + (choice["logprobs"] or {"content": []})["content"],
        }
    return [by_index[index] for index in sorted(by_index)]


def ids_in(answer):
    return [choice["token_ids"] for choice in choices_in(answer)]


def token_counts(answer):
    return [answer.usage[f"{name}_tokens"] for name in ("prompt", "completion", "total")]
