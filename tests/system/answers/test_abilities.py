"""What an engine can do is learnt by asking it."""

import asyncio

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster, stat
from tests.support.mock_engine import decoded, prefilled
from tests.support.replies import question, right_answer, right_text, without_comments, words
from tests.support.rig import CHAT, COMPLETIONS
from tests.support.waiting import until
from tests.system.fleet.parts import ASK, RIGHT, all_up, findings, plain
from tests.system.tenants.parts import PREEMPT, send, suspensions, until_queued, until_tokens

pytestmark = pytest.mark.usefixtures("skipping_clock")

RIGHT_CHAT = [right_answer(CHAT, "a", 300)]
WITH_FLAG = pytest.mark.parametrize("has_flag", [True, False], ids=["with the flag", "without"])


@WITH_FLAG
async def test_a_drain_moves_a_chat_only_to_an_engine_that_takes_ids(rig, fleet, has_flag):
    engines = [
        await rig.sim("decode", connector="none", version="0.36", enable_prompt_token_ids=flag)
        for flag in (False, False, has_flag)
    ]
    pd = await fleet(plain(*engines))
    engines[0].routes.faults.add(Fault("hang" if has_flag else "delay", after_tokens=5, seconds=1))
    stream = send(pd, "", "a", 300, True, CHAT)
    await until_tokens(engines, 5)

    async def is_empty():
        order = {"instances": engines[0].address, "move": True}
        return (await pd.post(order, "/instances/drain")).json["empty"]

    await until(is_empty)
    assert without_comments(await stream).texts == RIGHT_CHAT
    assert stat(engines, "requests") == [1, 0, int(has_flag)]


@WITH_FLAG
async def test_a_full_engine_is_pre_empted_only_if_it_takes_ids(rig, fleet, has_flag):
    config = {"version": "0.36", "enable_prompt_token_ids": has_flag, "max_num_seqs": 1}
    engine = await rig.sim("decode", connector="none", **config)
    pd = await fleet(plain(engine) | PREEMPT)
    engine.routes.faults.add(Fault("hang" if has_flag else "delay", after_tokens=5, seconds=1))
    batch = send(pd, "batch", "a", 300, True, CHAT)
    await until_tokens([engine], 5)
    assert (await send(pd, "chat", "b")).texts == [right_text("b", 4)]
    assert without_comments(await batch).texts == RIGHT_CHAT
    assert await suspensions(pd) == has_flag
    await until_queued(pd)


async def test_a_cut_chat_goes_on_where_ids_are_taken(rig, fleet):
    engines = [
        await rig.sim("decode", connector="none", version="0.36", enable_prompt_token_ids=flag)
        for flag in (False, False, True)
    ]
    pd = await fleet(plain(*engines))
    engines[0].routes.faults.add(Fault("cut", after_tokens=5))
    assert (await send(pd, "", "a", 300, True, CHAT)).texts == RIGHT_CHAT
    assert stat(engines, "requests") == [1, 0, 1]


@WITH_FLAG
async def test_the_check_warns_with_the_flag_and_passes(rig, fleet, has_flag):
    config = {"version": "0.36", "enable_prompt_token_ids": has_flag, "scale_out": has_flag}
    engine = await rig.sim("decode", connector="none", **config)
    report = (await (await fleet(plain(engine))).post(b"", "/check")).json
    cures = " ".join(one["cure"] for one in report["deployments"][0]["findings"])
    flags = [flag for flag in ("--enable-prompt-token-ids", "--enable-scale-out") if flag in cures]
    assert (report["ok"], len(flags)) == (True, 0 if has_flag else 2)


async def test_the_check_warns_of_a_store_that_ignores_the_salt(rig):
    cluster = await start_cluster(rig, "shared-storage")
    report = (await cluster.pd.post(b"", "/check")).json
    cures = " ".join(one["cure"] for one in report["deployments"][0]["findings"])
    assert (report["ok"], "private-cache: false" in cures) == (True, True)


@pytest.mark.parametrize(("version", "warnings"), [("0.32", 1), ("0.36", 0)])
async def test_the_check_warns_of_embeddings_without_the_salt(rig, fleet, version, warnings):
    engine = await rig.sim("decode", connector="none", pooling=True, version=version)
    report = (await (await fleet(plain(engine))).post(b"", "/check")).json
    found = report["deployments"][0]["findings"]
    assert (report["ok"], sum("/v2/embed" in one["problem"] for one in found)) == (True, warnings)


@pytest.mark.parametrize("connector", ["ascend-simple", "p2p-nccl"])
async def test_a_decoder_that_cannot_prefill_is_asked_nothing(rig, fleet, connector):
    prefiller, decoder = await rig.mock(prefilled), await rig.mock(decoded)
    members = {
        role: [f"{engine.address},kv=127.0.0.1:1"]
        for role, engine in (("prefill", prefiller), ("decode", decoder))
    }
    pd = await fleet({"connector": connector} | members | PREEMPT)
    assert (await send(pd, "batch", path=CHAT)).status == 200
    assert decoder.questions == []


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_more_ranks_are_named_than_the_engine_has(rig, way):
    engine = await rig.sim("decode", dp_size=2)
    if way == "plain":
        pd = await rig.pd("--connector", "none", "--decode", f"{engine.address},dp=4")
    else:
        pd = await rig.pd("--connector", "none")
        await rig.dp("--rank", f"{engine.address},dp=4", pd=pd)
    await pd.until_serving()
    assert [(await pd.post(ASK)).texts for _ in range(8)] == [RIGHT] * 8
    status = await pd.until_status(lambda status: findings(status, "ranks"))
    assert [one["cure"] for one in findings(status, "ranks")] == ["name it with dp=2"]
    if way == "plain":
        assert [one["state"] for one in status["members"]] == ["up", "up", "down", "down"]


async def test_an_engine_without_metrics_says_so_in_its_refusal(rig):
    def answer(request):
        if (rank := int(request.headers["x-data-parallel-rank"])) < 2:
            return decoded(request)
        message = f"data_parallel_rank {rank} is out of range [0, 2)."
        return request.reply({"error": {"message": message, "code": 400}}, 400)

    engine = await rig.mock(answer)
    pd = await rig.pd("--connector", "none", "--decode", f"{engine.address},dp=4")
    await pd.until_serving()
    assert [(await pd.post()).status for _ in range(8)] == [200] * 8
    assert findings(await pd.status(), "ranks")


async def test_a_frozen_core_proves_itself_before_it_gets_clients_again(rig):
    flags = ("--eject-time", 0.1, "--first-token-timeout", 1)
    frozen, healthy = await rig.mock(), await rig.sim("decode")
    frozen.answer_question = lambda request: None
    members = (f"--decode={one.address}" for one in (frozen, healthy))
    pd = await rig.pd("--connector", "none", *members, *flags)
    await all_up(pd)
    assert (await pd.post(ASK | {"stream": True})).texts == RIGHT
    [question_] = await until(lambda: frozen.questions)
    assert [(await pd.post(ASK)).texts for _ in range(4)] == [RIGHT] * 4
    assert len(frozen.requests) == 1
    decoded(question_)
    await all_up(pd)


async def test_a_reply_without_a_limit_prefers_the_long_context(rig):
    short, long = [await rig.sim("decode", max_model_len=length) for length in (2048, 131072)]
    cluster = await start_cluster(rig, "nixl", decoders=0)
    for engine in (short, long):
        await cluster.pd.post({"instances": engine.address, "type": "decode"}, "/instances/add")
    await all_up(cluster.pd, 3)
    body = {"messages": [{"role": "user", "content": words(9)}], "stop": [" "]}
    await asyncio.gather(*(cluster.pd.post(body, CHAT) for _ in range(4)))
    assert stat([short, long], "requests") == [0, 4]


async def test_no_other_model_answers_a_request_that_names_none(rig, fleet):
    first, second = [await rig.sim("decode", model=name) for name in "ab"]
    pd = await fleet({"deployments": {"a": plain(first), "b": plain(second)}})
    await first.stop()
    await pd.until_status(lambda status: findings(status, "down"))
    assert (await pd.post({"prompt": "a"})).status == 503
    assert stat([second], "requests") == [0]


async def test_a_model_whose_deployment_has_not_been_heard_yet_is_no_404(rig, fleet):
    first = await rig.sim("decode", model="a")
    pd = await fleet({"deployments": {"a": plain(first), "b": {"connector": "none"}}})
    assert (await pd.post(question(COMPLETIONS, "a", model="b"))).status == 503


async def test_a_new_front_door_waits_for_the_members_that_register(rig):
    first, second = [await rig.sim("decode", model=name) for name in "ab"]
    pd = await rig.pd("--connector", "none")
    await rig.join("decode", first.address, pd)
    await pd.until_serving()
    posting = pd.posting(question(COMPLETIONS, "a", model="b"))
    await pd.until_status(lambda status: status["in_flight"])
    await rig.join("decode", second.address, pd)
    assert (await posting).status == 200
