"""Streams of token ids that are cut, moved or pre-empted."""

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster
from tests.support.replies import without_comments
from tests.support.token_ids import (
    GENERATE,
    PROMPT,
    ask_ids,
    choices_in,
    ids_in,
    pieces,
    right_ids,
    token_counts,
)
from tests.system.fleet.parts import all_up, plain, split
from tests.system.tenants.parts import PREEMPT, key, suspensions, until_tokens


async def start(rig, connector="nixl", **options):
    flags = ("--eject-time", 0, "--retry-budget", 1)
    return await start_cluster(rig, connector, *flags, scale_out=True, **options)


@pytest.mark.parametrize("tokens_per_step", [1, 3])
@pytest.mark.parametrize("way", ["plain", "http", "link"])
async def test_any_cut_gives_the_engines_own_reply(rig, way, tokens_per_step):
    cluster = await start(rig, way=way, tokens_per_step=tokens_per_step)
    [decoder], body = cluster.decoders, ask_ids(stream=True, logprobs=0, min_tokens=6)
    right = await decoder.client.post(body, GENERATE)
    for events in range(1, len(right.events)):
        decoder.routes.faults.add(Fault("cut", after_events=events))
        answer = await cluster.pd.post(body, GENERATE)
        assert choices_in(answer) == choices_in(right)
        assert token_counts(answer) == token_counts(right)
        assert len({piece["request_id"] for piece in pieces(answer)}) == 1
        assert b'prompt_token_ids":[' not in answer.body
    assert (await cluster.recovery())["resumes"] >= len(right.events) - 4


@pytest.mark.parametrize("fault", ["cut", "abort", "recomputed", "error_event"])
@pytest.mark.parametrize("connector", ["nixl", "mooncake", "ascend-simple", "ascend-layerwise"])
async def test_it_goes_on_after_each_of_several_failures(rig, connector, fault):
    cluster = await start(rig, connector)
    cluster.decoders[0].routes.faults.add(Fault(fault, after_tokens=3, times=2))
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = ask_ids(stream=True, max_tokens=12) | {"return_token_ids": True}
    answer = await cluster.pd.post(body | {"stream_options": options}, GENERATE)
    assert ids_in(answer) == [right_ids(count=12)]
    events = pieces(answer)
    assert [one["usage"]["completion_tokens"] for one in events] == [*range(1, 13), 12]
    assert {one["usage"]["prompt_tokens"] for one in events} == {len(PROMPT)}
    assert [one["prompt_token_ids"] for one in events if one.get("prompt_token_ids")] == [PROMPT]
    assert (await cluster.recovery())["resumes"] == 2


@pytest.mark.parametrize(
    ("sampling", "fields"),
    [
        ({"presence_penalty": 0.5}, {}),
        ({"seed": 1, "temperature": 1}, {}),
        ({"stop": ["no such text"]}, {}),
        ({"structured_outputs": {"regex": "a+"}}, {}),
        ({"prompt_logprobs": 0}, {}),
        ({"extra_args": {"mine": 1}}, {}),
        ({"n": 2}, {}),
        ({}, {"output_mode": "text"}),
        ({}, {"features": {"mm_hashes": {"image": ["a"]}}}),
        ({}, {"content_parts": [{"type": "image_url", "uuid": "a"}]}),
    ],
)
async def test_what_cannot_be_resumed_exactly_ends_in_an_error(rig, sampling, fields):
    cluster = await start(rig)
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=3))
    answer = await cluster.pd.post(ask_ids(stream=True, **sampling) | fields, GENERATE)
    assert [one["error"]["code"] for one in answer.events if "error" in one] == [502]
    assert cluster.decoded("requests") == 1


async def test_a_stream_is_moved(rig, fleet):
    roles = ("prefill", "decode", "decode")
    prefiller, old, new = [await rig.sim(role, scale_out=True) for role in roles]
    pd = await fleet(split(prefiller, old))
    old.routes.faults.add(Fault("hang", after_tokens=3))
    stream = pd.posting(ask_ids(stream=True), GENERATE)
    await until_tokens([old], 3)
    await pd.post({"type": "decode", "instances": new.address}, "/instances/add")
    await all_up(pd, 3)
    await pd.post({"instances": old.address, "move": True}, "/instances/drain")
    assert ids_in(without_comments(await stream)) == [right_ids()]
    assert await suspensions(pd) == 1


async def test_a_stream_gives_way(rig, fleet):
    engine = await rig.sim("decode", scale_out=True)
    pd = await fleet(plain(engine) | PREEMPT)
    engine.routes.faults.add(Fault("hang", after_tokens=3))
    batch = pd.posting(ask_ids(stream=True), GENERATE, key("batch"))
    await until_tokens([engine], 3)
    assert ids_in(await pd.post(ask_ids(), GENERATE, key("chat"))) == [right_ids()]
    assert ids_in(without_comments(await batch)) == [right_ids()]
    assert await suspensions(pd) == 1
