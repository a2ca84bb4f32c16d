import json

import pytest

from tests.support.mock_engine import KV_PARAMS, whole_answer
from tests.support.replies import DONE, END, event
from tests.support.rig import CHAT, MESSAGES, RESPONSES


def chat(cached):
    details = None if cached is None else {"cached_tokens": cached}
    return {"prompt_tokens": 4609, "completion_tokens": 5, "prompt_tokens_details": details}


def response(cached):
    return {"input_tokens": 4609, "input_tokens_details": {"cached_tokens": cached, "more": []}}


def message(fresh, read, written):
    cache = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    return {"input_tokens": fresh, "output_tokens": 5, **cache}


def last_events(path, usage):
    if path == RESPONSES:
        return b"event: response.completed\n" + event({"response": {"usage": usage}})
    if path == MESSAGES:
        delta = event({"delta": {"stop_reason": "end_turn"}, "usage": usage})
        return b"event: message_delta\n%bevent: message_stop\n%b" % (delta, event({}))
    return END.replace(DONE, event({"choices": [], "usage": usage}) + DONE)


@pytest.fixture
async def answer_with(rig):
    async def answer_with(path, prefilled, decode):
        reply = {"usage": prefilled, "kv_transfer_params": KV_PARAMS}
        prefiller, decoder = await rig.mock(lambda r: r.reply(reply)), await rig.mock(decode)
        pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder.address)
        await pd.until_serving()
        return await pd.post(path=path)

    return answer_with


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "prefilled", "decoded", "expected"),
    [
        (CHAT, chat(3072), chat(4608), chat(3072)),
        (CHAT, chat(None), chat(4608), chat(0)),
        (CHAT, None, chat(4608), chat(0)),
        (CHAT, chat(3072), chat(None), chat(3072)),
        (CHAT, chat(None), chat(None), chat(None)),
        (RESPONSES, response(3072), response(4608), response(3072)),
        (MESSAGES, message(1537, 3072, 0), message(1, 4608, 0), message(1537, 3072, 0)),
        (MESSAGES, message(1537, 3072, 0), message(1, 0, 4608), message(0, 3072, 1537)),
    ],
)
async def test_only_the_cached_count_is_the_prefillers(
    answer_with, stream, path, prefilled, decoded, expected
):
    def decode(request):
        if stream:
            request.start_stream()
            request.chunk(event({"choices": [{"text": "a"}]}))
            request.end_stream(last_events(path, decoded))
        else:
            request.reply(whole_answer(path) | {"usage": decoded})

    assert (await answer_with(path, prefilled, decode)).usage == expected


async def test_other_values_keep_their_bytes(answer_with):
    choices = json.dumps([{"text": json.dumps({"usage": chat(9)})}]).encode()
    body = b'{"choices": %b, "x": 1.10, "usage": %b}' % (choices, json.dumps(chat(9)).encode())
    answer = await answer_with(CHAT, chat(1), lambda request: request.reply(body))
    assert answer.body.startswith(b'{"choices":%b,"x":1.10,' % choices)
    assert answer.cached_tokens == 1
