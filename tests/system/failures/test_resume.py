import asyncio
import json

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import KV_CONNECTORS, start_cluster
from tests.support.replies import (
    DONE,
    capture,
    event,
    parse_response,
    question,
    right_answer,
    words,
)
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.support.waiting import until

PROMPT = [1, 2]
# As long as a real event's envelope, so that tokens take the fast path.
ID = "i" * 100


def without_ids(events):
    return [part if part == "[DONE]" else part | {"id": "", "created": 0} for part in events]


@pytest.mark.parametrize("way", ["plain", "http", "link"])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
async def test_a_resumed_stream_is_event_for_event_an_uncut_one(rig, path, way):
    cluster = await start_cluster(rig, "nixl", "--eject-time", 0, way=way, decoders=2, node_count=2)
    for extra in ({}, {"return_token_ids": True, "min_tokens": 18}):
        body = question(path, words(40), 20, stream=True) | extra
        # The second has the prefiller's cache to report.
        _, uncut = [await cluster.pd.post(body, path) for _ in range(2)]
        for kind in ("cut", "error_event", "recomputed", "abort"):
            for decoder in cluster.decoders:
                decoder.routes.faults.add(Fault(kind, after_tokens=4))
            answer = await cluster.pd.post(body, path)
            assert without_ids(answer.events) == without_ids(uncut.events)
            assert len({(part["id"], part["created"]) for part in answer.events[:-1]}) == 1
            assert (b'token_ids":[' in answer.body) == bool(extra)
    assert (await cluster.recovery())["resumes"] == 16


@pytest.mark.parametrize("connector", KV_CONNECTORS)
async def test_every_connector_moves_the_longer_prompts_kv(rig, connector):
    cluster = await start_cluster(rig, connector)
    for path in (COMPLETIONS, CHAT):
        cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=3))
        answer = await cluster.pd.post(question(path, "a", 8, stream=True), path)
        assert answer.texts == [right_answer(path, "a", 8)]
    assert (cluster.decoded("prompt_tokens_computed"), await cluster.recovery()) == (
        0,
        {"resumes": 2},
    )


@pytest.mark.parametrize("way", ["http", "link"])
async def test_a_dp_proxy_that_stops_loses_no_stream(rig, way):
    cluster = await start_cluster(rig, "nixl", way=way, decoders=2, node_count=2)
    for decoder in cluster.decoders:
        decoder.routes.faults.add(Fault("hang", after_tokens=5, times=2))
    postings = [cluster.pd.posting(question(CHAT, str(n), 12, stream=True), CHAT) for n in range(4)]
    await until(lambda: cluster.decoded("open") == 4 and cluster.decoded("tokens") >= 20)
    await cluster.nodes[0].stop()
    done = await until(lambda: (d := [p for p in postings if p.done()]) and len(d) == 2 and d)
    for posting in postings:
        if posting in done:
            assert posting.result().texts == [right_answer(CHAT, str(postings.index(posting)), 12)]
        posting.cancel()


@pytest.mark.parametrize("kind", ["cut", "recomputed"])
@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2},
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"regex": "a"}},
        {"stop": ["end" * 30]},
        {"stop": ["end"], "include_stop_str_in_output": True},
        {"presence_penalty": 0.5},
        {"frequency_penalty": 0.5},
        {"seed": 1, "temperature": 0.7},
        {"echo": True},
        {"logprobs": 0},
        {"tools": [{"type": "function"}]},
        {"a_field_of_next_year": 1},
    ],
    ids=lambda fields: next(iter(fields)),
)
async def test_what_is_not_known_to_continue_ends_in_an_error(rig, fields, kind):
    cluster = await start_cluster(rig, "nixl")
    cluster.decoders[0].routes.faults.add(Fault(kind, after_tokens=2))
    answer = await cluster.pd.post(question(COMPLETIONS, "a", stream=True) | fields)
    *tokens, last = answer.events
    assert (len(tokens), last["error"]["code"]) == (2, 502 if kind == "cut" else 503)
    assert cluster.decoded("requests") == 1


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
async def test_the_other_routes_end_in_an_error(rig, path):
    cluster = await start_cluster(rig, "nixl")
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=2))
    last = (await cluster.pd.post(question(path, "a", stream=True), path)).events[-1]
    assert last["type"] == ("error" if path == MESSAGES else "response.failed")


async def test_fields_at_their_defaults_stop_nothing(rig):
    cluster = await start_cluster(rig, "nixl")
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=2))
    idle = {"n": 1, "stop": [], "presence_penalty": 0.0, "seed": 3, "logprobs": False, "x": None}
    idle |= {"include_reasoning": True, "length_penalty": 1.0, "session_id": "s"}
    answer = await cluster.pd.post({"prompt": "a", "stream": True, "temperature": 0} | idle)
    assert answer.texts == [right_answer(COMPLETIONS, "a", 16)]


@pytest.mark.parametrize("kind", ["cut", "error_event", "recomputed", "abort"])
async def test_an_unstreamed_request_starts_again(rig, kind):
    cluster = await start_cluster(rig, "nixl")
    cluster.decoders[0].routes.faults.add(Fault(kind, after_tokens=4))
    answer = await cluster.pd.post(question(CHAT, "a", 10) | {"stop": ["x"]}, CHAT)
    assert (answer.texts, answer.usage["completion_tokens"]) == ([right_answer(CHAT, "a", 10)], 10)


@pytest.mark.parametrize("limit", [0, 2])
async def test_resumes_are_limited(rig, limit):
    cluster = await start_cluster(rig, "nixl", "--max-resumes", limit)
    cluster.decoders[0].routes.faults.add(Fault("recomputed", after_tokens=1, times=-1))
    *tokens, last = (await cluster.pd.post({"prompt": "a", "stream": True})).events
    assert (len(tokens), last["error"]["code"]) == (limit + 1, 503)


def compact(payload):
    return b"data: %b\n\n" % json.dumps(payload, separators=(",", ":")).encode()


def role(prompt=PROMPT):
    choice = {"index": 0, "delta": {"role": "assistant", "content": ""}}
    return compact({"id": ID, "choices": [choice], "prompt_token_ids": prompt})


def token(ids, finish_reason=None, **delta):
    choice = {
        "index": 0,
        "delta": delta,
        "logprobs": None,
        "finish_reason": finish_reason,
        "token_ids": ids,
    }
    return compact({"id": ID, "choices": [choice]})


@pytest.fixture(params=["plain", "link"])
async def cut_after(request, start, decoders):
    """Runs a chat whose first decoder sends these events, one by one, and dies."""
    decoders[0].answer = decoders[1].answer = None
    way = request.param

    async def cut_after(*events, **fields):
        pd = await start(way=way)
        posting = pd.posting({"messages": [], "stream": True, **fields}, CHAT)
        request = await decoders[0].next_request()
        request.start_stream()
        for one in (role(), *events):
            request.chunk(one)
            await pd.status()
        request.cut()
        return posting

    return cut_after


async def test_a_character_that_was_cut_in_half_is_made_again(cut_after, prefillers, decoders):
    tokens = [
        token([100], content="a"),
        token([101, 102], content="b"),
        *[token([103], content="")] * 3,
    ]
    posting = await cut_after(*tokens, max_tokens=99, max_completion_tokens=9, min_tokens=5)
    request = await decoders[1].next_request()
    longer = [*PROMPT, 100, 101, 102]
    assert [request.json[name] for name in ("max_completion_tokens", "min_tokens")] == [6, 2]
    for leg in (prefillers[1].requests[-1], request):
        assert leg.json["kv_transfer_params"]["prompt_token_ids"] == longer
    request.start_stream()
    request.end_stream(role(longer) + token([103, 104], "stop", content="é") + DONE)
    assert (await posting).texts == ["abé"]


@pytest.mark.parametrize(
    "events",
    [
        [token([100], content="a"), token([101], tool_calls=[{"index": 0}])],
        [token([100], content="a"), token([100], content="a"), token([105], content=" ")],
        [token([100], content="a"), token([101], audio="next year's")],
        [token([100], content="a"), token(None, content="b")],
        [token([100], content="a"), token([100], content="b")],
    ],
    ids=["tool call", "part of a mark", "unknown output", "no ids", "other ids"],
)
async def test_a_parsers_state_is_not_guessed_at(cut_after, decoders, events):
    answer = await (await cut_after(*events))
    assert answer.events[-1]["error"]["code"] == 502
    assert not [request for request in decoders[1].requests if request.target == CHAT]
    assert b'token_ids":[' not in answer.body


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"reasoning": "a"}, {"content": "b"}),
        ({"content": "a"}, {"reasoning": "b"}),
        ({"content": "a"}, {"tool_calls": [{"index": 0, "function": {"name": "b"}}]}),
    ],
    ids=["out of reasoning", "back into reasoning", "into a call"],
)
async def test_a_leg_that_starts_in_another_state_is_not_relayed(
    cut_after, decoders, before, after
):
    posting = await cut_after(token([100], **before))
    request = await decoders[1].next_request()
    request.start_stream()
    request.chunk(role([*PROMPT, 100]) + token([101], **after))
    answer = await posting
    assert "could not be resumed" in answer.events[-1]["error"]["message"]
    assert b'"b"' not in answer.body


async def test_a_model_whose_parser_ignores_the_prompt_is_not_resumed(
    cut_after, prefillers, decoders
):
    for prefiller in prefillers:
        prefiller.answer = lambda request: request.reply({"prompt": "<|start|>assistant"})
    answer = await (await cut_after(token([100], reasoning="assistant")))
    assert "cannot pick up" in answer.events[-1]["error"]["message"]
    assert decoders[1].requests == []


async def test_an_event_that_ends_inside_a_character_gives_up_those_ids(cut_after, decoders):
    tokens = [token([100], content="a")] * 2 + [token([100, 101, 103, 103], content="ab")]
    posting = await cut_after(*tokens)
    request = await decoders[1].next_request()
    longer = [*PROMPT, 100, 100, 100, 101]
    assert request.json["kv_transfer_params"]["prompt_token_ids"] == longer
    request.start_stream()
    # A parser may hold back the white space that it sees first.
    request.end_stream(role(longer) + token([104]) + token([104], "stop", content=" é") + DONE)
    assert (
        "".join(e["choices"][0]["delta"].get("content", "") for e in (await posting).events[:-1])
        == "aaab é"
    )


@pytest.mark.parametrize("kind", ["error_event", "recomputed", "abort"])
async def test_a_chat_that_fails_after_its_role_has_not_begun(rig, kind):
    cluster = await start_cluster(rig, "nixl", way="link")
    cluster.decoders[0].routes.faults.add(Fault(kind))
    answer = await cluster.pd.post(question(CHAT, "a", stream=True) | {"stop": ["x"]}, CHAT)
    assert answer.texts == [right_answer(CHAT, "a")]
    assert await cluster.recovery() == {"retries": 1, "kv_stranded": 1}


async def test_resumes_on_a_living_engine_draw_on_the_budget(rig):
    cluster = await start_cluster(rig, "nixl", "--retry-budget", 0)
    for kind, last in (("cut", "[DONE]"), ("error_event", "error")):
        cluster.decoders[0].routes.faults.add(Fault(kind, after_tokens=1))
        assert last in (await cluster.pd.post({"prompt": "a", "stream": True})).events[-1]


@pytest.mark.parametrize(
    ("name", "normal", "aborted"),
    [
        ("responses_stream", b'"status":"incomplete","text"', b'"status":"cancelled","text"'),
        ("messages_stream", b'"stop_reason":"max_tokens"', b'"stop_reason":null'),
        ("messages_stream", b'"stop_sequence":null},', b'"stop_sequence":"recomputed"},'),
    ],
)
async def test_an_abort_on_the_other_routes_is_an_error(start, decoders, name, normal, aborted):
    route, body, raw = capture(name)
    stream = parse_response(raw).body.replace(normal, aborted)
    decoders[0].answer = lambda request: (request.start_stream(), request.end_stream(stream))
    *events, last = (await (await start()).post(body, route)).events
    assert "the request" in last.get("response", last)["error"]["message"]
    assert not {"message_stop", "response.completed"} & {one["type"] for one in events}


async def test_a_message_without_a_stop_reason_starts_again(start, decoders):
    route, body, raw = capture("pd_messages_1_prefill")
    whole = parse_response(raw).body
    decoders[0].answer = lambda r: r.reply(whole.replace(b'"stop_reason":"max_tokens",', b""))
    decoders[1].answer = lambda r: r.reply(whole)
    assert (await (await start()).post(body, route)).json["stop_reason"] == "max_tokens"


async def test_a_decoder_that_ignores_the_ids_is_not_relayed(cut_after, decoders):
    posting = await cut_after(token([100], content="a"))
    request = await decoders[1].next_request()
    request.start_stream()
    request.chunk(role() + token([100], content="again"))
    answer = await posting
    assert "did not take the token ids" in answer.events[-1]["error"]["message"]
    assert b"again" not in answer.body
    await asyncio.wait_for(request.closed.wait(), 5)


async def test_a_cut_after_the_finish_reason_needs_no_decoder(cut_after, decoders):
    events = token([100], content="a"), token([101], "stop", content="b")
    answer = await (await cut_after(*events, stream_options={"include_usage": True}))
    assert answer.texts == ["ab"]
    assert answer.usage == {"prompt_tokens": 2, "completion_tokens": 2, "total_tokens": 4}
    assert decoders[1].requests == []


async def test_an_eviction_that_shares_its_event_with_a_token_is_seen(cut_after, decoders):
    last = token([102], "stop", content="lost").replace(
        b',"token', b',"stop_reason":"recomputed","token'
    )
    posting = await cut_after(token([100], content="a"), token([101], content="b"), last)
    request = await decoders[1].next_request()
    request.start_stream()
    request.end_stream(role([*PROMPT, 100, 101]) + token([102], "stop", content="c") + DONE)
    assert (await posting).texts == ["abc"]


async def test_a_clients_own_stop_string_is_no_eviction(start, decoders):
    choice = {"index": 0, "text": "a", "finish_reason": "stop", "stop_reason": "recomputed"}
    stream = event({"choices": [choice]}) + DONE
    decoders[0].answer = lambda request: (request.start_stream(), request.end_stream(stream))
    assert (await (await start()).post({"stream": True, "stop": "recomputed"})).body == stream
