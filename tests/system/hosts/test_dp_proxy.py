"""Who may register with a DP proxy, dial its link and its group, and steer its engines."""

import json

import pytest

from tests.system.hosts.parts import (
    DOOR,
    DP,
    ENGINE,
    NODE,
    OTHER,
    PD,
    PROMPT,
    STRANGER,
    dp_proxy,
    front_door,
    keys_seen_by,
    prompts_of,
    recorder,
    refused,
    registration,
    requests_of,
    steps,
    up,
)

KEY = ("--cluster-key", "correct horse")
ITS_DOOR = ("--pd-proxy", f"{DOOR}:30002")
ITS_RANK = ("--rank", "127.0.0.1:8000")
COMPLETIONS = f"{NODE}:{DP}/v1/completions"
KV = {"remote_host": STRANGER, "do_remote_prefill": True}
HAND_OFFS = [
    ({"kv_transfer_params": KV}, []),
    ({"ec_transfer_params": KV}, []),
    ({"vllm_xargs": {"kv_transfer_params": KV}}, []),
    ({"request_id": "___prefill_addr_a:1___decode_addr_b:2_c"}, []),
    ({}, ["x-request-id: ___prefill_addr_a:1___decode_addr_b:2_c"]),
    ({}, ["x-lockstep-no-idle: 1"]),
]


async def test_a_stranger_cannot_take_the_place_of_a_rank(network):
    keys = (*KEY, "--api-key", "client", "--admin-key", "admin")
    ranks = ("--rank", f"{ENGINE}:9000", "--dp-size", 2, "--independent")
    dp = dp_proxy(network, *keys, *ranks, env={"OPENAI_API_KEY": "sk-ours"})
    ours = recorder(network, NODE, registration(f"{NODE}:8000"))
    address = f"{STRANGER}:8000"
    theirs = recorder(network, STRANGER, registration(address), steps(address))
    status = await network.host(NODE).until_status(
        DP, lambda it: up(it) and len(it["refused"]) == 2, "admin"
    )
    assert up(status) == {f"{NODE}:8000"}
    assert refused(status) == {(STRANGER, "--register-port"), (STRANGER, "--notify-port")}
    assert f"--allow-network {STRANGER}" in dp.log
    assert (keys_seen_by(ours), requests_of(theirs)) == ({"Bearer sk-ours"}, [])


async def test_a_rank_that_registers_once_outlasts_a_missing_flag(network):
    node, address, flags = network.host(NODE), f"{OTHER}:8000", ("--dp-size", 1)
    rank = recorder(network, OTHER, registration(address))
    # First its one message waits in its own queue, and later the state file has it.
    for _ in range(2):
        dp = dp_proxy(network, *flags)
        status = await node.until_status(DP, lambda it: it["refused"])
        assert (status["members"], refused(status)) == ([], {(OTHER, "--register-port")})
        dp.kill()
        dp = dp_proxy(network, *flags, "--allow-network", OTHER, env={"OPENAI_API_KEY": "sk-ours"})
        await node.until_status(DP, lambda it: up(it) == {address})
        dp.kill()
    assert keys_seen_by(rank) == {None}


async def test_the_nodes_of_a_group_admit_each_other_and_no_one_else(network):
    front_door(network, "--connector", "none", "--allow-network", NODE, "--allow-network", OTHER)
    group = ("--group", "g", "--group-nodes", 2, "--group-port", 30008, "--link-port", 30007)
    for host in (NODE, OTHER):
        recorder(network, host)
        dp_proxy(network, *ITS_DOOR, *ITS_RANK, *group, on=host)
    await network.host(DOOR).until_status(
        PD, lambda it: [(m["state"], m["transport"]) for m in it["members"]] == [("up", "link")] * 2
    )
    knocks = [("PUB", f"{NODE}:30008", "often", "{}"), ("DEALER", f"{NODE}:30007", "often", "{}")]
    recorder(network, STRANGER, *knocks)
    expected = {(STRANGER, "--group-port"), (STRANGER, "--link-port")}
    status = await network.host(NODE).until_status(DP, lambda it: refused(it) == expected)
    assert not any(status["dropped_messages"].values())


async def test_only_front_doors_and_allowed_hosts_steer(network):
    network.set_names({"door": DOOR})
    dp_proxy(network, "--pd-proxy", "door:30002", *ITS_RANK, "--allow-network", OTHER)
    rank, stranger = recorder(network, NODE), network.host(STRANGER)
    await network.host(NODE).until_status(DP, lambda it: it["serving"])

    for fields, headers in HAND_OFFS:
        status, answer = await stranger.http(COMPLETIONS, PROMPT | fields, headers)
        assert status == 403
        assert "--allow-network" in answer["error"]["message"]
    assert (await stranger.http(f"{COMPLETIONS}/", PROMPT | HAND_OFFS[0][0]))[0] == 403
    assert prompts_of(rank) == []
    assert refused(await network.host(NODE).until_status(DP, bool)) == {(STRANGER, "--port")}

    plain = PROMPT | {"request_id": "theirs", "kv_transfer_params": None}
    headers = ["x-request-id: theirs", "x-data-parallel-rank: theirs"]
    assert (await stranger.http(COMPLETIONS, plain, headers))[0] == 200
    assert (await stranger.http(f"{NODE}:{DP}/health"))[0] == 200
    [served] = prompts_of(rank)
    assert "theirs" not in json.dumps(served)

    for host in (DOOR, NODE, OTHER):
        body, headers = PROMPT | {"kv_transfer_params": KV}, [f"x-request-id: {host}"]
        assert (await network.host(host).http(COMPLETIONS, body, headers))[0] == 200
        last = prompts_of(rank)[-1]
        assert (last["body"], last["headers"]["x-request-id"]) == (body, host)


async def test_a_caller_with_the_key_steers(network):
    dp_proxy(network, *ITS_RANK, "--api-key", "client", "--admin-key", "admin")
    rank, body = recorder(network, NODE), PROMPT | {"kv_transfer_params": KV}
    await network.host(NODE).until_status(DP, lambda it: it["serving"], "admin")
    assert (await network.host(OTHER).http(COMPLETIONS, body))[0] == 401
    assert (await network.host(OTHER).http(COMPLETIONS, body, ["x-api-key: client"]))[0] == 200
    assert [one["body"] for one in prompts_of(rank)] == [body]


async def test_a_front_door_that_may_not_steer_says_so_and_sends_nothing(network):
    door, rank = network.host(DOOR), recorder(network, NODE)
    front_door(network, "--prefill", f"{ENGINE}:8000", "--decode", f"{NODE}:{DP}")
    prefiller, dp = recorder(network, ENGINE), dp_proxy(network, *ITS_RANK)
    cure = f"--allow-network {DOOR}"
    await door.until_status(PD, lambda it: cure in it["reason"] and up(it))
    assert (await door.http(f"localhost:{PD}/v1/completions", PROMPT))[0] == 503
    assert prompts_of(prefiller) == prompts_of(rank) == []
    assert cure in " ".join((await door.run("lockstep", "status"))[1].split())
    assert cure in dp.log

    dp.kill()
    dp_proxy(network, *ITS_RANK, *cure.split())
    await door.until_status(PD, lambda it: it["serving"])


@pytest.mark.parametrize("keys", [KEY, ()], ids=["keyed", "keyless"])
async def test_a_front_door_that_is_reached_under_another_address(network, keys):
    door, virtual = network.host(DOOR), "10.0.0.100"
    assert (await door.run("ip", "address", "add", f"{virtual}/24", "dev", "eth0"))[0] == 0
    front_door(network, "--connector", "none", "--allow-network", NODE, *keys)
    recorder(network, NODE)
    dp_proxy(network, "--pd-proxy", f"{virtual}:30002", *ITS_RANK, *keys)
    if keys:
        await door.until_status(PD, lambda it: it["serving"])
        assert (await door.http(COMPLETIONS, PROMPT | {"kv_transfer_params": KV}))[0] == 200
    else:
        await door.until_status(PD, lambda it: f"--allow-network {DOOR}" in it["reason"])
