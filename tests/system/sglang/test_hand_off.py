"""Both legs meet in a room that is new, and that no client has a say in."""

import asyncio

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.replies import question, right_answer, right_text, words
from tests.support.rig import CHAT, COMPLETIONS, bearer
from tests.support.waiting import cancel, until
from tests.system.sglang.parts import APIS, on_every_way, split_and_plain, start, taken

pytestmark = pytest.mark.usefixtures("skipping_clock")

STEERING = {
    "bootstrap_host": "2.2.2.2",
    "bootstrap_port": 1,
    "bootstrap_room": 7,
    "routed_dp_rank": 5,
    "disagg_prefill_dp_rank": 5,
    "rid": "theirs",
    "request_id": "theirs",
}
OVERRIDES = {
    "x-override-bootstrap-room": "7",
    "x-override-bootstrap-host": "2.2.2.2",
    "x-override-rid": "theirs",
    "x-override-routed-dp-rank": "5",
    "x-data-parallel-rank": "5",
    "x-sglext-return-input-ids": "1",
    "x-request-id": "theirs",
}


@on_every_way
@split_and_plain
async def test_every_api_gets_the_right_answer(rig, connector, way):
    cluster = await start(rig, connector=connector, way=way, dp_size=2)
    asked = [(path, f"{path} {stream}", stream) for path in APIS for stream in (False, True)]
    answers = await asyncio.gather(
        *(cluster.pd.post(question(path, text, 6, stream), path) for path, text, stream in asked)
    )
    for (path, text, _), answer in zip(asked, answers, strict=True):
        assert answer.texts == [right_answer(path, text)]
        assert b"sglext" not in answer.body
        assert b'token_ids":[' not in answer.body
    assert await cluster.recovery() == {}
    for engine in (*cluster.prefillers, *cluster.decoders):
        assert {call.rank for call in engine.routes.calls} == {0, 1}


@split_and_plain
@pytest.mark.parametrize("path", APIS)
async def test_a_client_steers_nothing(rig, connector, path):
    cluster = await start(rig, connector=connector, header_overrides=True)
    for stream in (False, True):
        answer = await cluster.pd.post(question(path, "a", 6, stream) | STEERING, path, OVERRIDES)
        assert answer.texts == [right_answer(path, "a")]
        assert b"sglext" not in answer.body
    for steering in (one for e in (*cluster.prefillers, *cluster.decoders) for one in taken(e)):
        assert steering.bootstrap_room != 7
        assert steering.rid != "theirs"
        assert (steering.routed_dp_rank, steering.disagg_prefill_dp_rank) == (None, None)


@pytest.mark.parametrize("field", ["lora_path", "session_params"])
async def test_a_field_that_we_could_not_honour_is_refused(rig, field):
    cluster = await start(rig)
    answer = await cluster.pd.post(question(COMPLETIONS, "a") | {field: "theirs"})
    assert (answer.status, field in answer.error) == (400, True)
    assert cluster.prefilled("requests") == 0


@pytest.mark.parametrize("stream", [False, True])
async def test_samples_and_lists_are_split(rig, stream):
    cluster = await start(rig)
    body = question(COMPLETIONS, ["a", "b c"], 4, stream) | {"n": 2}
    body |= {"stream_options": {"include_usage": True}} if stream else {}
    answer = await cluster.pd.post(body)
    assert answer.texts == [right_text(text, 4) for text in ("a", "a", "b c", "b c")]
    assert answer.usage["completion_tokens"] == 16
    assert len({one.bootstrap_room for one in taken(cluster.decoders[0])}) == 4


@on_every_way
@pytest.mark.parametrize("role", ["prefillers", "decoders"])
async def test_a_leg_that_fails_closes_the_other_and_the_retry_has_a_new_room(rig, role, way):
    cluster = await start(rig, way=way, room_timeout=3600)
    getattr(cluster, role)[0].routes.faults.add(Fault("refuse"))
    answer = await cluster.pd.post(question(COMPLETIONS, "a", 6, True))
    assert answer.texts == [right_answer(COMPLETIONS, "a")]
    assert await cluster.recovery() == {"retries": 1}
    await until(lambda: cluster.prefilled("rooms_waiting") + cluster.decoded("rooms_waiting") == 0)
    assert not rig.rooms_used_twice()


@pytest.mark.parametrize(
    ("slow", "other"), [("prefillers", "decoders"), ("decoders", "prefillers")]
)
async def test_a_client_that_leaves_closes_both_legs(rig, slow, other):
    cluster = await start(rig, room_timeout=3600)
    getattr(cluster, slow)[0].routes.faults.add(Fault("hang"))
    request = cluster.pd.posting(question(COMPLETIONS, "a", 6, True))
    await until(lambda: stat(getattr(cluster, other), "requests") == [1])
    await cancel([request])
    engines = (*cluster.prefillers, *cluster.decoders)
    await until(lambda: not any(engine.routes.control.open for engine in engines))


@pytest.mark.parametrize("path", APIS)
async def test_usage_has_the_prefillers_cached_tokens(rig, path):
    cluster = await start(rig)
    body = question(path, words(300))
    first, second = [await cluster.pd.post(body, path) for _ in range(2)]
    assert not first.cached_tokens
    assert second.cached_tokens > 200


async def test_a_client_cannot_abort_the_requests_of_others(rig):
    decoder = await rig.sim("decode", family="sglang")
    dp = await rig.dp("--rank", decoder.spec, "--api-key", "key")
    await dp.until_serving()
    assert (await dp.post({"abort_all": True}, "/abort_request")).status == 401
    assert (await dp.post({"abort_all": True}, "/abort_request", bearer("key"))).status == 404
    pd = await rig.pd("--connector", "none", "--decode", decoder.spec)
    assert (await pd.post({"abort_all": True}, "/abort_request")).status == 404
    assert stat([decoder], "abort_calls") == [0]


async def test_a_refusal_names_no_path_and_no_room(rig):
    cluster = await start(rig)
    answer = await cluster.pd.post({"model": "simulated", "max_tokens": 1}, CHAT)
    assert answer.status == 400
    assert b"messages" in answer.body
    assert b"bootstrap" not in answer.body
    assert b"File " not in answer.body


async def test_engines_that_render_a_chat_differently_are_not_paired(rig):
    prefiller = await rig.sim("prefill", connector="sglang", parser="hermes")
    decoder = await rig.sim("decode", connector="sglang")
    pd = await rig.pd("--connector=sglang", "--prefill", prefiller.spec, "--decode", decoder.spec)
    await pd.until_serving()
    answer = await pd.post(question(CHAT, "a", 6, True), CHAT)
    assert (answer.status, "renders a chat differently" in answer.error) == (502, True)
    assert stat([prefiller, decoder], "requests") == [0, 0]


async def test_a_decoders_error_about_a_dead_prefiller_is_not_blamed_on_it(rig):
    """Both legs fail together, and the decoder's error may be the first that we see."""
    cluster = await start(rig, "--probe-interval", 600, "--max-attempts", 2, prefillers=2)
    dying, [decoder] = cluster.prefillers[0], cluster.decoders
    dying.routes.faults.add(Fault("hang", times=-1))
    dying.routes.faults.add(Fault("unhealthy"))
    decoder.routes.faults.add(Fault("refuse", status=500))
    answer = await cluster.pd.post(question(COMPLETIONS, "a", 6, True))
    assert answer.texts == [right_answer(COMPLETIONS, "a")]
    states = {one["address"]: one["state"] for one in (await cluster.pd.status())["members"]}
    assert (states[dying.address], states[decoder.address]) == ("down", "up")
