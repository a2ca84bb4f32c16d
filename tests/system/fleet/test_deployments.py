import asyncio

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.replies import question, right_answer, right_text, words
from tests.support.rig import COMPLETIONS, ROUTES
from tests.system.fleet.parts import all_up, plain, split, until_requests

pytestmark = pytest.mark.usefixtures("skipping_clock")


def ask(pd, model, text="a"):
    return pd.post(question(COMPLETIONS, text, model=model))


async def test_each_model_goes_to_its_own_deployment_and_connector(rig, fleet):
    big = [await rig.sim(role, model="big") for role in ("prefill", "decode")]
    small = await rig.sim("decode", model="org/small")
    pd = await fleet({"deployments": {"a": split(*big, alias=["sonnet=big"]), "b": plain(small)}})
    for path in ROUTES:
        for model in ("big", "sonnet", "org/small"):
            answer = await pd.post(question(path, "hi", model=model), path)
            assert answer.texts == [right_answer(path, "hi")]
    assert stat([*big, small], "requests") == [8, 8, 4]
    assert stat(big, "prompt_tokens_pulled")[1] > 0

    assert (await pd.post({"prompt": "no model"})).json["model"] == "big"
    unknown = await ask(pd, "huge")
    assert (unknown.status, "big, org/small, sonnet" in unknown.error) == (404, True)
    listed = (await pd.get("/v1/models")).json["data"]
    assert [card["id"] for card in listed] == ["big", "sonnet", "org/small"]
    counts = (await pd.get("/healthcheck")).json
    assert (counts["prefill_instances"], counts["decode_instances"]) == (1, 2)
    status = await pd.status()
    assert [(one["name"], one["connector"]) for one in status["deployments"]] == [
        ("a", "nixl"),
        ("b", "none"),
    ]
    assert [member["deployment"] for member in status["members"]] == ["a", "a", "b"]


async def test_one_deployments_overload_and_death_leave_the_other_alone(rig, fleet):
    a, b = [await rig.sim("decode", model=name) for name in "ab"]
    limits = {"max-per-rank": 1, "queue-size": 1, "outage-grace": 0}
    pd = await fleet(limits | {"deployments": {"a": plain(a), "b": plain(b)}})
    a.routes.faults.add(Fault("hang"))
    stuck = [asyncio.create_task(ask(pd, "a")) for _ in range(2)]
    status = await pd.until_status(lambda status: status["waiting"]["decoder"] == 1)
    assert status["deployments"][0]["oldest_request"]["phase"] == "decode"
    assert status["deployments"][1]["oldest_request"] is None
    assert [(await ask(pd, model)).status for model in "ab"] == [429, 200]

    await a.stop()
    assert all(answer.status >= 500 for answer in await asyncio.gather(*stuck))
    await pd.until_status(lambda status: not status["deployments"][0]["serving"])
    assert [(await ask(pd, model)).status for model in ("a", "b", "c", "")] == [503, 200, 404, 503]
    assert (await pd.get("/health")).status == 200
    await b.stop()
    await pd.until_serving(False)
    reason = (await pd.get("/health")).error
    assert all(f"{name}: no decode" in reason for name in "ab")


async def test_the_first_deployment_that_can_serve_a_model_gets_it(rig, fleet):
    first, second = [await rig.sim("decode") for _ in range(2)]
    pd = await fleet({"deployments": {"a": plain(first), "b": plain(second)}})
    await ask(pd, "simulated")
    assert stat([first, second], "requests") == [1, 0]
    await first.stop()
    await pd.until_status(lambda status: not status["deployments"][0]["serving"])
    assert (await ask(pd, "simulated")).status == 200


async def test_a_name_is_not_called_unknown_while_a_deployment_has_never_answered(rig, fleet):
    up, loading = await rig.sim("decode"), await rig.sim("decode", start=False)
    pd = await fleet({"deployments": {"a": plain(up)}})
    await pd.reload({"deployments": {"a": plain(up), "b": plain(loading)}})
    assert (await ask(pd, "the-loading-one")).status == 503


async def test_heartbeats_join_the_deployment_that_they_name(rig, fleet):
    pd = await fleet({"connector": "none", "deployments": {"a": {}, "b": {}}})
    engines = [await rig.sim("decode", model=name) for name in ("m0", "m1", "m2", "m3")]
    await rig.join("decode", engines[0].address, pd)
    await rig.join("decode", engines[1].address, pd, flags=["--deployment", "a"])
    node = await rig.dp("--rank", engines[2].address, "--deployment", "b", pd=pd)
    await rig.join("decode", engines[3].address, pd, flags=["--deployment", "typo"])
    await pd.until_status(lambda status: status["members_turned_away"])
    homes = {one["address"]: one["deployment"] for one in (await all_up(pd, 3))["members"]}
    assert homes == {engines[0].address: "default", engines[1].address: "a", node.address: "b"}
    assert [(await ask(pd, f"m{n}")).status for n in range(4)] == [200, 200, 200, 404]

    # The file's word beats the heartbeat's.
    config = {"connector": "none", "deployments": {"a": {}, "b": plain(engines[1])}}
    await pd.reload(config)
    await rig.join("decode", engines[1].address, pd, flags=["--deployment", "a"])
    await pd.until_status(lambda status: "a" not in [m["deployment"] for m in status["members"]])


async def test_each_deployment_sends_its_own_engine_key(rig, fleet):
    engines = [await rig.mock(lambda request: request.reply({"count": 1})) for _ in "ab"]
    engines[0].models, engines[1].models = ["a"], ["b"]
    own = plain(engines[1], **{"engine-api-key": "b"})
    pd = await fleet({"engine-api-key": "a", "deployments": {"a": plain(engines[0]), "b": own}})
    for name, engine in zip("ab", engines, strict=True):
        await pd.post({"model": name}, "/tokenize")
        assert engine.requests[0].headers["authorization"] == f"Bearer {name}"


@pytest.mark.parametrize("flag", ["--decode-policy", "--prefill-policy"])
async def test_plain_engines_are_chosen_by_prefix(rig, flag):
    engines = [await rig.sim("decode") for _ in range(3)]
    pd = await rig.pd(
        "--connector", "none", flag, "prefix", *(f"--decode={e.address}" for e in engines)
    )
    await all_up(pd)
    for turn in range(3):
        for topic in "xy":
            answer = await ask(pd, "simulated", words(200 + turn, topic))
            assert (answer.cached_tokens >= 192) == (turn > 0)
    assert not any((await pd.status())["local_prefills"].values())


async def test_plain_engines_get_retries_and_resumes(rig):
    engines = [await rig.sim("decode") for _ in range(2)]
    pd = await rig.pd("--connector", "none", *(f"--decode={e.address}" for e in engines))
    await all_up(pd)
    engines[0].routes.faults.add(Fault("refuse"))
    engines[1].routes.faults.add(Fault("cut", after_tokens=3))
    body = question(COMPLETIONS, "a", 9, stream=True) | {"kv_transfer_params": {"remote_host": "x"}}
    assert (await pd.post(body | {"stop": ["zzz"]})).texts == [right_text("a", 9)]
    recovery = (await pd.status())["recovery"]
    assert (recovery["retries"], recovery["resumes"]) == (1, 1)


@pytest.mark.parametrize("connector", ["nixl", "mooncake", "ascend-layerwise"])
async def test_decoders_prefill_while_no_prefiller_is_up(rig, connector):
    prefiller, decoder = [
        await rig.sim(role, connector=connector) for role in ("prefill", "decode")
    ]
    members = ("--prefill", prefiller.spec, "--decode", decoder.spec)
    pd = await rig.pd(*members, "--connector", connector, "--prefill-fallback", "--outage-grace", 0)
    await all_up(pd)
    kv_port = int(prefiller.kv_address.rpartition(":")[2])
    await prefiller.stop()
    for text in ("before a probe has seen it", "and after"):
        assert (await ask(pd, "simulated", text)).texts == [right_text(text, 6)]
    assert (await pd.get("/health")).status == 200
    assert (await pd.status())["local_prefills"]["no_prefiller"] == 2
    await rig.sim("prefill", connector=connector, port=prefiller.port, kv_port=kv_port)
    await all_up(pd)
    await ask(pd, "simulated", "it is back")
    assert stat([decoder], "prompt_tokens_pulled")[0] > 0


async def test_a_request_that_waits_for_a_prefiller_falls_back_too(rig):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    members = ("--prefill", prefiller.spec, "--decode", decoder.spec)
    pd = await rig.pd(*members, "--prefill-fallback", "--max-per-prefiller", 1)
    await all_up(pd)
    prefiller.routes.faults.add(Fault("hang"))
    asked = [asyncio.create_task(ask(pd, "simulated")) for _ in range(3)]
    await until_requests(prefiller)
    await pd.until_status(lambda status: status["waiting"]["prefiller"] == 2)
    await prefiller.stop()
    assert [answer.texts for answer in await asyncio.gather(*asked)] == [[right_text("a", 6)]] * 3


async def test_decoders_that_cannot_prefill_are_not_asked_to(rig, caplog):
    decoder = await rig.sim("decode", connector="ascend-simple")
    pd = await rig.pd(
        "--decode", decoder.spec, "--connector", "ascend-simple", "--prefill-fallback"
    )
    await all_up(pd)
    assert (await ask(pd, "simulated")).status == 503
    assert "--prefill-fallback has no effect" in caplog.text
