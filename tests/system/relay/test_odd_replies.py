"""Replies that are valid but unusual leak nothing, and lose nothing."""

import json

import pytest

from tests.support.mock_engine import decoded, prefilled
from tests.support.replies import DONE

ASK = {"prompt": "hi", "max_tokens": 9, "stream": True}
PARAMS = {"prompt_token_ids": [1, 2], "token_ids": [3], "remote_host": "secret"}


def token(text, ids=None, end=None, index=0, prompt=None, **outer):
    choice = {"index": index, "text": text, "finish_reason": end, "token_ids": ids}
    choice |= {"prompt_token_ids": prompt} if prompt else {}
    payload = {"id": "c", "created": 1, "choices": [choice]} | outer
    return b"data: %b\n\n" % json.dumps(payload, separators=(",", ":")).encode()


FIRST = token("a", [5], prompt=[1, 2])


def streaming(*events, is_cut=False):
    def answer(request):
        request.start_stream()
        for one in events:
            request.chunk(one)
        request.cut() if is_cut else request.end_stream()

    return answer


@pytest.fixture
def door(rig):
    async def start(answer, prefill=prefilled):
        prefiller, decoder = await rig.mock(prefill), await rig.mock(answer)
        pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder.address)
        await pd.until_serving()
        return pd, decoder

    return start


async def test_ids_inside_the_prefillers_parameters_reach_the_decoder(door):
    params = {"do_remote_prefill": True, "remote_engine_id": "e", "prompt_token_ids": [1, 2]}
    reply = {"choices": [{"text": "x"}], "kv_transfer_params": params}
    pd, decoder = await door(decoded, lambda request: request.reply(reply))
    await pd.post({"prompt": "hi"})
    assert decoder.requests[0].json["kv_transfer_params"] == params


@pytest.mark.parametrize("ids", [None, [3, -1]])
async def test_a_whole_reply_loses_its_parameters_whatever_ids_it_has(door, ids):
    reply = {"choices": [{"text": "x", "finish_reason": "stop", "token_ids": ids}]}
    pd, _ = await door(lambda request: request.reply(reply | {"kv_transfer_params": PARAMS}))
    answer = await pd.post({"prompt": "hi", "return_token_ids": True})
    assert answer.json == reply | {"kv_transfer_params": None}


@pytest.mark.parametrize(
    "events",
    [
        [FIRST, token("b", [6]), token("c", [7], "stop", kv_transfer_params=PARAMS), DONE],
        [FIRST, token("b", [6], kv_transfer_params=PARAMS), token("c", [7], "stop"), DONE],
        [FIRST, token("b", [6, -1]), token("c", [-1], "stop", kv_transfer_params=PARAMS), DONE],
        [FIRST, token("b", [6], odd=float("nan")), token("c", [7], "stop"), DONE],
        [FIRST, token("b", [6]), token("c", [7], "stop"), b"data: [DONE] \n\n"],
    ],
    ids=["ids in parameters", "early parameters", "negative ids", "NaN", "space after the end"],
)
async def test_a_stream_shows_its_text_and_neither_ids_nor_parameters(door, events):
    pd, _ = await door(streaming(*events))
    body = (await pd.post(ASK)).body
    shown = [json.loads(line[6:]) for line in body.split(b"\n\n")[:3]]
    assert [one["choices"][0]["text"] for one in shown] == ["a", "b", "c"]
    assert body.split(b"\n\n")[3:] == [events[-1][:-2], b""]
    assert b"secret" not in body
    assert b'token_ids":[' not in body


async def test_a_stream_of_two_choices_shows_no_parameters(door):
    tokens = [token("a"), token("b", index=1), token("c", kv_transfer_params=PARAMS)]
    pd, _ = await door(streaming(*tokens, token("", end="stop"), token("", None, "stop", 1), DONE))
    answer = await pd.post(ASK | {"n": 2})
    assert (answer.texts, b"secret" in answer.body) == (["ac", "b"], False)


async def test_parameters_in_an_event_that_cannot_be_read_end_the_stream(door):
    odd = token("b", [6], odd=float("nan"), kv_transfer_params=PARAMS)
    pd, _ = await door(streaming(FIRST, odd, token("c", [7], "stop"), DONE))
    body = (await pd.post(ASK)).body
    assert (b"secret" in body, b'"error"' in body) == (False, True)


async def test_only_the_last_of_continuous_usages_tells_of_the_cache(door):
    def usage(tokens):
        return {"prompt_tokens": 2, "completion_tokens": tokens}

    cached = {"prompt_tokens_details": {"cached_tokens": 1}}
    reply = {"choices": [{"text": "x"}], "usage": usage(1) | cached}
    reply["kv_transfer_params"] = {"do_remote_prefill": True}
    tokens = token("a", [5], prompt=[1, 2], usage=usage(1)), token("b", [6], "stop", usage=usage(2))
    last = token("", choices=[], usage=usage(2))
    pd, _ = await door(streaming(*tokens, last, DONE), lambda request: request.reply(reply))
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = (await pd.post(ASK | {"stream_options": options})).body.split(b"\n\n")[:3]
    usages = [json.loads(one[6:])["usage"] for one in events]
    assert usages == [usage(1), usage(2), usage(2) | cached]


async def test_a_resumed_stream_passes_on_a_text_that_is_no_string(door):
    second = token("b", [6], prompt=[1, 2, 5]), token(["x"], [7]), token("c", [8], "stop"), DONE
    legs = iter([streaming(FIRST, is_cut=True), streaming(*second)])
    pd, _ = await door(lambda request: next(legs)(request))
    events = (await pd.post(ASK)).body.split(b"\n\n")[:-2]
    assert [json.loads(one[6:])["choices"][0]["text"] for one in events] == ["a", "b", ["x"], "c"]
