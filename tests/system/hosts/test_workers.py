"""Who may register with a front door whose supervisor has the register port."""

from tests.system.hosts.parts import (
    DOOR,
    ENGINE,
    NODE,
    OTHER,
    PD,
    front_door,
    heartbeats,
    recorder,
    refused,
    up,
)


async def test_the_supervisor_admits_the_hosts_that_its_workers_have(network, tmp_path):
    door, config = network.host(DOOR), tmp_path / "config.yaml"
    config.write_text(f"connector: none\ndecode: ['{ENGINE}:9000']")
    front_door(network, "--config", config, "--lease", 2, "--workers", 2)
    for host in (ENGINE, NODE, OTHER):
        recorder(network, host, heartbeats(f"{host}:8000"))
    await door.until_status(PD, lambda it: up(it) == {f"{ENGINE}:8000"} and len(it["refused"]) == 2)

    config.write_text(f"connector: none\ndecode: ['{NODE}:9000']")
    assert (await door.http(f"localhost:{PD}/reload", {}))[0] == 200
    added = {"type": "decode", "instances": f"{OTHER}:9000"}
    assert (await door.http(f"localhost:{PD}/instances/add", added))[0] == 200
    wanted = {f"{NODE}:8000", f"{OTHER}:8000"}, {(ENGINE, "--register-port")}
    await door.until_status(PD, lambda it: (up(it), refused(it)) == wanted)
