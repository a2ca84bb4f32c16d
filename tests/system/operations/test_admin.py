import asyncio

import pytest

from tests.support.mock_engine import decoded, prefilled
from tests.support.replies import right_text
from tests.support.waiting import settled, until

KEY = {"Authorization": "Bearer admin"}


async def change(pd, verb, instances, headers=None, **fields):
    return await pd.post({"instances": instances, **fields}, f"/instances/{verb}", headers)


async def until_empty(pd, address):
    async def is_empty():
        return (await change(pd, "drain", address)).json["empty"]

    await until(is_empty)


async def until_state(pd, address, state):
    await pd.until_status(
        lambda s: {m["address"]: m["state"] for m in s["members"]}.get(address) == state
    )


async def test_members_are_added_and_removed_as_vllm_ascends_users_do(rig):
    pd, prefiller, decoder = await rig.pd(), await rig.mock(prefilled), await rig.mock()
    await change(pd, "add", prefiller.address, type="prefill")
    answer = await change(pd, "add", [decoder.address], type="decode")
    assert answer.json["current_prefill_instances"] == [prefiller.address]
    await pd.until_serving()
    posting = pd.posting()
    request = await decoder.next_request()
    for _ in range(2):
        answer = await change(pd, "remove", decoder.address, type="decode")
        assert (answer.status, answer.json["current_decode_instances"]) == (200, [])
    assert (await pd.post()).status == 503
    decoded(request)
    assert (await posting).status == 200
    await change(pd, "add", decoder.address)
    await pd.until_serving()


@pytest.mark.parametrize(
    ("verb", "body", "status", "cause"),
    [
        ("add", {"instances": "a:1"}, 400, "give its type"),
        ("add", {"type": "decoder", "instances": "a:1"}, 400, "not prefill or decode"),
        ("add", {"type": "decode", "instances": ["127.0.0.1:1", "b"]}, 400, "'b' has no port"),
        ("add", {"type": "decode", "instances": []}, 400, "empty"),
        ("add", {"type": "decode"}, 400, "instances"),
        ("drain", {"instances": "a:1"}, 404, "a:1 is not a member"),
    ],
)
async def test_a_bad_change_is_refused_whole(rig, verb, body, status, cause):
    pd = await rig.pd()
    answer = await pd.post(body, f"/instances/{verb}")
    assert (answer.status, cause in answer.json["error"]["message"]) == (status, True)
    assert (await pd.status())["members"] == []


@pytest.mark.parametrize(("verb", "state"), [("drain", "drained"), ("remove", None)])
async def test_a_member_stays_out_despite_its_heartbeats(rig, verb, state):
    pd, engine = await rig.pd(), await rig.mock()
    sidecar = await rig.join("decode", engine.address, pd, flags=("--heartbeat", "0.02"))
    await until_state(pd, engine.address, "up")
    await change(pd, verb, engine.address)
    await sidecar.stop()
    await rig.join("decode", engine.address, pd, flags=("--heartbeat", "0.02"))

    async def states():
        return [member["state"] for member in (await pd.status())["members"]]

    await until_state(pd, engine.address, state)
    assert await settled(states) == ([state] if state else [])
    await change(pd, "add", engine.address)
    await until_state(pd, engine.address, "up")


async def test_a_prefiller_is_not_empty_until_its_kv_has_been_collected(rig):
    prefiller, decoder = await rig.mock(prefilled), await rig.mock()
    pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder.address)
    await pd.until_serving()
    posting = pd.posting()
    request = await decoder.next_request()
    assert (await change(pd, "drain", prefiller.address)).json["open_requests"] == 1
    decoded(request)
    await posting
    await until_empty(pd, prefiller.address)


async def test_a_drained_node_withdraws_from_every_front_door_and_loses_nothing(rig):
    prefiller = await rig.sim("prefill")
    doors = first, second = [await rig.pd("--prefill", prefiller.address) for _ in range(2)]
    node, other = [await rig.node(2, "--pd-proxy", second.register, pd=first) for _ in range(2)]
    for door in doors:
        await door.until_members({one.address: "up" for one in (prefiller, node, other)})
    answers, running = [], True

    async def client(door):
        while running:
            answers.append(await door.post({"prompt": "a", "max_tokens": 30, "stream": True}))

    clients = asyncio.gather(*(client(door) for door in doors * 3))
    await until(lambda: answers)
    await until_empty(first, node.address)
    await until_state(second, node.address, "drained")
    assert (await node.status())["in_flight"] == 0
    await node.stop()
    enough = len(answers) + 6
    await until(lambda: len(answers) > enough)
    running = False
    await clients
    assert {tuple(answer.texts) for answer in answers} == {(right_text("a", 30),)}
    assert [(await door.status())["recovery"]["resumes"] for door in doors] == [0, 0]

    # It stays out after a restart, and any front door can put it back.
    await node.start()
    await until_state(second, node.address, "drained")
    await until_state(first, node.address, "drained")
    await change(second, "add", node.address)
    await until_state(first, node.address, "up")


async def test_a_node_that_has_forgotten_is_drained_again(rig):
    pd = await rig.pd()
    dp = await rig.dp("--rank", (await rig.mock()).address, pd=pd)
    await until_state(pd, dp.address, "up")
    await until_empty(pd, dp.address)
    await dp.stop()
    await dp.start("--state-dir", rig.state_dir / "new")
    await dp.until_status(lambda status: "drained" in status["reason"])


async def test_a_group_is_empty_only_when_all_its_nodes_are(rig):
    pd = await rig.pd()
    busy, idle = await rig.group(2, 1, pd=pd)
    posting = busy.posting({"prompt": "a", "max_tokens": 9999})
    await pd.until_status(lambda status: any(member["tokens"] for member in status["members"]))
    assert (await change(pd, "drain", idle.address)).json["open_requests"] == 1
    refusal = await change(pd, "drain", idle.ranks[0].address)
    assert f"name its node, {idle.address}" in refusal.json["error"]["message"]
    await busy.until_serving(False)
    posting.cancel()
    await until_empty(pd, idle.address)


async def test_a_node_can_be_drained_at_its_own_port(rig):
    pd = await rig.pd()
    dp = await rig.node(1, pd=pd)
    assert (await dp.ask("POST", "/drain")).json == {
        "drained": True,
        "empty": True,
        "open_requests": 0,
    }
    await until_state(pd, dp.address, "drained")
    await dp.ask("POST", "/resume")
    await until_state(pd, dp.address, "up")


async def test_prefix_caches_are_reset_through_nodes_which_never_see_the_admin_key(rig):
    prefiller, *ranks = [await rig.mock(lambda request: request.reply(b"")) for _ in range(3)]
    keys = ("--admin-key", "admin", "--engine-api-key", "inner")
    pd = await rig.pd("--prefill", prefiller.address, *keys)
    dp = await rig.dp(*(f"--rank={rank.address}" for rank in ranks), *keys, pd=pd)
    await pd.until_serving()
    path = "/reset_prefix_cache?reset_external=true"
    assert (await pd.ask("POST", path, headers=KEY)).status == 200
    for engine in (prefiller, *ranks):
        [request] = engine.requests
        assert (request.target, request.headers["authorization"]) == (path, "Bearer inner")
    prefiller.answer = lambda request: request.reply({}, 404)
    ranks[1].answer = lambda request: request.reply({"success": False})
    answer = await pd.ask("POST", path, headers=KEY)
    assert (answer.status, answer.json["failed"]) == (500, [f"http://{prefiller.address}", dp.url])
    assert "VLLM_SERVER_DEV_MODE" in answer.json["reasons"][f"http://{prefiller.address}"]
    assert f"{ranks[1].address}: it declined" in answer.json["reasons"][dp.url]


async def test_putting_back_twice_does_not_undo_the_next_drain(rig):
    first, second = await rig.pd(), await rig.pd()
    dp = await rig.node(1, "--pd-proxy", second.register, pd=first)
    await until_state(first, dp.address, "up")
    await until_empty(first, dp.address)
    for door in (first, second):
        await change(door, "add", dp.address)
        for each in (first, second):
            await until_state(each, dp.address, "up")
    await change(first, "drain", dp.address)

    async def serving():
        return (await dp.status())["serving"]

    await until_state(second, dp.address, "drained")
    assert not await settled(serving)


async def test_a_group_is_drained_put_back_and_removed_as_one(rig):
    pd = await rig.pd()
    first, second = await rig.group(2, 1, "--heartbeat", 0.05, pd=pd)
    await until_state(pd, first.address, "up")
    await until_empty(pd, first.address)
    await until_state(pd, second.address, "drained")
    await change(pd, "add", second.address)
    await pd.until_members({first.address: "up", second.address: "up"})
    refusal = await change(pd, "remove", first.address)
    assert f"name {second.address} too" in refusal.json["error"]["message"]
    assert (await change(pd, "remove", [first.address, second.address])).status == 200


async def test_a_registered_member_comes_back_as_it_was(rig):
    pd, engine = await rig.pd(), await rig.mock()
    sidecar = await rig.join("prefill", f"{engine.address},dp=2", pd, flags=("--heartbeat", "0.02"))
    await until_state(pd, engine.address, "up")
    for verb in ("remove", "add"):
        await change(pd, verb, engine.address, type="prefill")
    await pd.until_status(lambda s: [m["source"] for m in s["members"]] == ["registration"] * 2)
    assert (await change(pd, "add", f"{engine.address},dp=4")).status == 400

    await change(pd, "drain", engine.address)
    await sidecar.stop()
    assert (await pd.until_members({}))["held_out"]["drained"] == [engine.address]
    assert (await change(pd, "add", engine.address)).status == 200
    assert (await pd.status())["held_out"] == {"drained": [], "removed": [], "turned_away": []}


async def test_a_drain_waits_for_other_senders_requests_and_no_longer(rig):
    pd, rank = await rig.pd(), await rig.mock()
    dp = await rig.dp("--rank", rank.address, pd=pd)
    await until_state(pd, dp.address, "up")
    posting = dp.posting()
    request = await rank.next_request()
    await change(pd, "drain", dp.address)
    await pd.until_status(lambda status: status["members"][0]["tokens"])
    await dp.until_serving(False)
    assert not (await change(pd, "drain", dp.address)).json["empty"]
    decoded(request)
    await posting
    await until_empty(pd, dp.address)
