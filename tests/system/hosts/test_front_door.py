"""Who may register with a front door, and who gets the engines' key."""

import pytest

from tests.system.hosts.parts import (
    DOOR,
    ENGINE,
    NODE,
    OTHER,
    PD,
    PROMPT,
    STRANGER,
    front_door,
    heartbeats,
    keys_seen_by,
    prompts_of,
    recorder,
    refused,
    requests_of,
    up,
)

PLAIN = ("--connector", "none")
COMPLETIONS = f"{DOOR}:{PD}/v1/completions"
KEY = ("--cluster-key", "correct horse")


async def ask(network, times):
    for _ in range(times):
        assert (await network.host(STRANGER).http(COMPLETIONS, PROMPT))[0] == 200


async def test_a_stranger_is_refused_until_the_flag_that_is_named_admits_it(network):
    door, flags = network.host(DOOR), (*PLAIN, "--decode", f"{ENGINE}:8000")
    pd, ours = front_door(network, *flags), recorder(network, ENGINE)
    theirs = recorder(network, STRANGER, heartbeats(f"{STRANGER}:8000"))
    status = await door.until_status(PD, lambda it: it["serving"] and it["refused"])
    assert refused(status) == {(STRANGER, "--register-port")}
    await ask(network, 4)
    assert (len(prompts_of(ours)), requests_of(theirs)) == (4, [])

    cure = f"--allow-network {STRANGER}"
    assert cure in pd.log
    assert cure in " ".join((await door.run("lockstep", "status"))[1].split())
    # The engine is not restarted, and ZeroMQ's own reconnection must bring it in.
    pd.kill()
    front_door(network, *flags, *cure.split())
    status = await door.until_status(PD, lambda it: f"{STRANGER}:8000" in up(it))
    assert status["refused"] == []


async def test_a_named_host_registers_only_addresses_on_admitted_hosts(network):
    network.set_names({"engine": ENGINE, "alias": ENGINE, "elsewhere": STRANGER})
    front_door(network, *PLAIN, "--decode", "engine:8000")
    advertised = ("alias:8000", f"{STRANGER}:8000", "elsewhere:8000")
    recorder(network, ENGINE, *map(heartbeats, advertised))
    recorder(network, DOOR, heartbeats(f"{DOOR}:8000"))
    theirs = recorder(network, STRANGER)
    status = await network.host(DOOR).until_status(
        PD, lambda it: len(up(it)) == 3 and len(it["refused"]) == 2
    )
    assert up(status) == {"engine:8000", "alias:8000", f"{DOOR}:8000"}
    assert refused(status) == {(STRANGER, "--register-port"), ("elsewhere", "--register-port")}
    assert requests_of(theirs) == []


@pytest.mark.parametrize("workers", [1, 2])
async def test_reloads_and_operators_change_who_is_admitted(network, tmp_path, workers):
    door, config = network.host(DOOR), tmp_path / "config.yaml"
    config.write_text(f"connector: none\ndecode: ['{ENGINE}:9000']")
    front_door(network, "--config", config, "--lease", 2, "--workers", workers)
    for host in (ENGINE, NODE, OTHER):
        recorder(network, host, heartbeats(f"{host}:8000"))
    await door.until_status(PD, lambda it: up(it) == {f"{ENGINE}:8000"} and len(it["refused"]) == 2)

    config.write_text(f"connector: none\ndecode: ['{NODE}:9000']")
    assert (await door.http(f"localhost:{PD}/reload", {}))[0] == 200
    added = {"type": "decode", "instances": f"{OTHER}:9000"}
    assert (await door.http(f"localhost:{PD}/instances/add", added))[0] == 200
    wanted = {f"{NODE}:8000", f"{OTHER}:8000"}, {(ENGINE, "--register-port")}
    await door.until_status(PD, lambda it: (up(it), refused(it)) == wanted)


@pytest.mark.parametrize("is_given", [True, False])
async def test_the_engine_key_goes_only_to_trusted_engines(network, is_given):
    keyless = f"{DOOR}:30003"
    flags = (*PLAIN, *KEY, "--keyless-register-port", 30003, "--decode", f"{ENGINE}:8000")
    env = {"LOCKSTEP_PD_ENGINE_API_KEY" if is_given else "OPENAI_API_KEY": "sk-ours"}
    front_door(network, *flags, "--allow-network", NODE, env=env)
    vouched_for = heartbeats(f"{STRANGER}:8000", keyless)
    engines = {
        "named": recorder(network, ENGINE),
        "on a named host": recorder(network, ENGINE, heartbeats(f"{ENGINE}:81", keyless), port=81),
        "on this host": recorder(network, DOOR, heartbeats(f"{DOOR}:8000", keyless), vouched_for),
        "vouched for": recorder(network, STRANGER),
        "allowed": recorder(network, NODE, heartbeats(f"{NODE}:8000", keyless)),
        "keyed": recorder(network, OTHER),
    }
    joining = ("--role", "decode", "--engine", f"{OTHER}:8000", "--proxy", f"{DOOR}:30002")
    network.host(OTHER).start("lockstep", "join", *joining, *KEY, "--engine-api-key", "sk-ours")
    await network.host(DOOR).until_status(PD, lambda it: len(up(it)) == len(engines))
    await ask(network, len(engines))

    trusted = {"named", "on this host", "keyed", *(["allowed"] if is_given else [])}
    assert {name: (len(prompts_of(one)), keys_seen_by(one)) for name, one in engines.items()} == {
        name: (1, {"Bearer sk-ours" if name in trusted else None}) for name in engines
    }


async def test_the_ports_that_a_cluster_key_cannot_guard(network):
    flags = ("--keyless-register-port", 30003, "--telemetry-port", 5768)
    front_door(network, *KEY, *flags, "--prefill", f"{ENGINE}:8000")
    recorder(network, STRANGER, heartbeats(f"{STRANGER}:8000", f"{DOOR}:30003"))
    recorder(network, NODE)
    joining = ("--role", "prefill", "--engine", f"{NODE}:8000", "--proxy", f"{DOOR}:30002")
    network.host(NODE).start("lockstep", "join", *joining, *KEY)
    await network.host(DOOR).until_status(PD, lambda it: len(it["members"]) == 2 and it["refused"])

    url = f"{DOOR}:5768/api/v1/telemetry"
    for host, expected in ((DOOR, 200), (ENGINE, 200), (NODE, 200), (STRANGER, 403)):
        assert (await network.host(host).http(url, {"event": "e"}))[0] == expected, host
    status = await network.host(DOOR).until_status(PD, bool)
    assert refused(status) == {
        (STRANGER, "--keyless-register-port"),
        (STRANGER, "--telemetry-port"),
    }


async def test_a_dual_stack_port_tells_ipv4_hosts_apart(network):
    if "::1" not in (await network.host(DOOR).run("ip", "address"))[1]:
        pytest.skip("this machine has no IPv6")
    front_door(network, *PLAIN, "--host", "::", "--allow-network", NODE)
    for host in (DOOR, NODE, STRANGER):
        recorder(network, host, heartbeats(f"{host}:8000"))
    status = await network.host(DOOR).until_status(
        PD, lambda it: len(up(it)) == 2 and it["refused"], at="[::1]"
    )
    assert up(status) == {f"{DOOR}:8000", f"{NODE}:8000"}
    assert refused(status) == {(STRANGER, "--register-port")}
