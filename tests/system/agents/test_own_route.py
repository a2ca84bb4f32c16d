"""Whatever cannot run as a chat goes by its own route, and no placeholder is ever answered."""

import asyncio
from dataclasses import replace

import pytest

from engine_sim.faults import Fault
from proxy_core.relay.leg import Leg
from tests.support.agents import MESSAGES, RESPONSES, WEATHER, ask, comparable, content, error_in
from tests.support.cluster import stat
from tests.support.replies import words
from tests.support.rig import CHAT, COMPLETIONS
from tests.system.agents.parts import both_routes, own_answer, resume_report, start

PICTURE = {"type": "image", "source": {"type": "url", "url": "http://example.invalid/a.png"}}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "b", "input": {}}]}


async def check_own_route(rig, cluster, body, path):
    """It gets the engine's own reply, and a cut is an error."""
    right = await own_answer(rig, cluster, body, path)
    assert comparable(await cluster.pd.post(body, path)) == comparable(right)
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=4))
    assert error_in(await cluster.pd.post(body, path))
    assert "resumes" not in await cluster.recovery()


@pytest.mark.parametrize(
    ("path", "fields", "why"),
    [
        (MESSAGES, {"surprise": 1}, "it sets `surprise`"),
        (MESSAGES, {"messages": [{"role": "user", "content": [PICTURE]}]}, "its media"),
        (MESSAGES, {"thinking": {"type": "disabled"}}, "it turns thinking off"),
        (
            MESSAGES,
            {"messages": [CALL], "tools": [WEATHER[MESSAGES]], "tool_choice": {"type": "any"}},
            "it forces a tool call after earlier ones",
        ),
        (RESPONSES, {"presence_penalty": 0.5}, "it sets `presence_penalty`"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "it asks for logprobs"),
        (RESPONSES, {"truncation": "auto"}, "it needs the text of its prompt"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "none of its `tools` is a function"),
    ],
)
async def test_a_request_that_a_chat_could_change_keeps_its_route(rig, caplog, path, fields, why):
    await check_own_route(rig, await start(rig), ask(path, limit=30, **fields), path)
    assert why in caplog.text


@pytest.mark.parametrize(
    ("path", "flags", "config", "cure"),
    [
        (MESSAGES, (), {"scale_out": False}, "--enable-scale-out"),
        (MESSAGES, (), {"version": "0.26"}, "0.32"),
        (RESPONSES, (), {"version": ""}, "0.32"),
        (RESPONSES, (), {"parser": "harmony"}, "no flag"),
        (RESPONSES, (), {"connector": "p2p-nccl"}, "connector"),
        (RESPONSES, (), {"connector": "ascend-layerwise"}, "connector"),
        (RESPONSES, (), {"version": "0.36", "connector": "lmcache"}, "--enable-prompt-token-ids"),
        (MESSAGES, ("--max-resumes", 0), {}, "raise"),
    ],
)
async def test_the_status_says_what_would_add_a_route(rig, path, flags, config, cure):
    cluster = await start(rig, *flags, **config)
    await check_own_route(rig, cluster, ask(path, limit=30), path)
    report = (await resume_report(cluster.pd))[path]
    assert report["can_resume"] is False
    assert cure in report["cure"]


@pytest.mark.parametrize("scale_out", [True, False])
async def test_a_check_finds_out_which_routes_can_resume(rig, scale_out):
    cluster = await start(rig, scale_out=scale_out, way="link")
    before = await resume_report(cluster.pd)
    assert [before[path]["can_resume"] for path in (COMPLETIONS, MESSAGES)] == [True, None]
    [check] = (await cluster.pd.post(b"", "/check")).json["deployments"]
    expected = {COMPLETIONS: True, CHAT: True, RESPONSES: True, MESSAGES: scale_out}
    assert {one["route"]: one["can_resume"] for one in check["resume"]} == expected
    assert list((await resume_report(cluster.pd)).values()) == check["resume"]


def stop_taking_ids(engine):
    """As if it had been restarted as another version, too fast for a probe to notice."""
    engine.routes.config = replace(engine.routes.config, connector="none")


@both_routes
async def test_a_decoder_that_ignores_the_ids_never_answers_the_placeholder(rig, path):
    cluster, body = await start(rig, version="0.36"), ask(path)
    right = comparable(await own_answer(rig, cluster, body, path))
    assert comparable(await cluster.pd.post(body, path)) == right
    stop_taking_ids(cluster.decoders[0])
    for requests in (3, 4):  # it is found out once
        assert comparable(await cluster.pd.post(body, path)) == right
        assert cluster.decoded("requests") == requests
    assert "--enable-prompt-token-ids" in (await resume_report(cluster.pd))[path]["cure"]


@both_routes
async def test_nor_does_it_on_a_resumed_leg(rig, path):
    cluster, body = await start(rig, version="0.36"), ask(path)
    [decoder], right = cluster.decoders, await own_answer(rig, cluster, body, path)
    decoder.routes.faults.add(Fault("cut", after_events=6, seconds=0))
    cluster.prefillers[0].routes.faults.add(Fault("delay", seconds=0))
    cluster.prefillers[0].routes.faults.add(Fault("delay", seconds=0.5))
    stream = cluster.pd.posting(body, path)
    await cluster.pd.until_status(lambda status: status["recovery"]["resumes"])
    stop_taking_ids(decoder)
    *shown, _ = [one for one in (await stream).events if one["type"] != "response.failed"]
    assert "could not be resumed" in error_in(await stream)
    deltas = [one["delta"] for one in shown if "delta" in one]
    assert deltas == [one["delta"] for one in right.events if "delta" in one][: len(deltas)]


@pytest.mark.parametrize(
    ("path", "connector", "is_late"),
    [
        *((path, "nixl", False) for path in (MESSAGES, RESPONSES)),
        *((MESSAGES, name, late) for name in ("mooncake", "ascend-layerwise") for late in (0, 1)),
    ],
)
async def test_a_prefiller_that_ignores_the_ids_hands_over_no_placeholder(
    rig, monkeypatch, path, connector, is_late
):
    cluster, body = await start(rig, version="0.36", connector=connector), ask(path, words(300))
    right, reply = content(await own_answer(rig, cluster, body, path)), Leg.reply

    async def after_the_decoders_output(leg):
        whole = await reply(leg)
        await asyncio.sleep(0.3)
        return whole

    await cluster.pd.post(ask(path), path)
    stop_taking_ids(cluster.prefillers[0])
    if is_late:
        monkeypatch.setattr(Leg, "reply", after_the_decoders_output)
    # The second finds the decoder's cache as the first has left it.
    for _ in range(2):
        cluster.decoders[0].routes.faults.add(Fault("cut", after_events=6))
        assert content(await cluster.pd.post(body, path)) == right
    assert sum((await cluster.local_prefills()).values()) == 2


@both_routes
@pytest.mark.parametrize("fields", [{"limit": 5000}, {"prompt": words(3000)}])
async def test_a_refusal_is_that_of_the_clients_own_route(rig, path, fields):
    cluster, body = await start(rig, max_model_len=2000), ask(path, **fields)
    answer, right = await cluster.pd.post(body, path), await own_answer(rig, cluster, body, path)
    assert (answer.status, answer.json) == (400, right.json)


@both_routes
async def test_a_chat_that_is_refused_is_sent_again_on_its_own_route(rig, path):
    cluster, body = await start(rig), ask(path)
    cluster.decoders[0].routes.faults.add(Fault("refuse", status=400))
    right = await own_answer(rig, cluster, body, path)
    assert comparable(await cluster.pd.post(body, path)) == comparable(right)


@pytest.mark.parametrize("fault", ["refuse", "error_event"])
async def test_an_engines_failure_has_the_shape_of_the_clients_api(rig, fault):
    cluster = await start(rig, "--max-attempts", 1)
    cluster.decoders[0].routes.faults.add(Fault(fault))
    answer = await cluster.pd.post(ask(MESSAGES), MESSAGES)
    assert (answer.status, answer.json["type"]) == (500, "error")
    assert answer.json["error"]["type"] == "api_error"


@pytest.mark.parametrize("fault", ["refuse", "cut"])
async def test_another_engine_renders_if_the_first_fails(rig, fault):
    cluster, body = await start(rig), ask(MESSAGES)
    cluster.prefillers[0].routes.faults.add(Fault(fault, target="render"))
    cluster.decoders[0].routes.faults.add(Fault("cut", after_events=6))
    right = await own_answer(rig, cluster, body, MESSAGES)
    assert content(await cluster.pd.post(body, MESSAGES)) == content(right)
    assert stat(cluster.decoders, "render_calls") == [1]


@pytest.mark.usefixtures("skipping_clock")
async def test_an_engine_that_hangs_on_its_render_route_is_left_alone(rig):
    cluster = await start(rig)
    cluster.prefillers[0].routes.faults.add(Fault("hang", target="render", times=5))
    for _ in range(3):
        assert error_in(await cluster.pd.post(ask(MESSAGES), MESSAGES)) is None
    assert (cluster.prefilled("render_calls"), cluster.decoded("render_calls")) == (1, 3)


async def test_clients_cannot_call_the_render_route(rig):
    cluster = await start(rig)
    assert (await cluster.pd.post(ask(MESSAGES), f"{MESSAGES}/render")).status == 404
