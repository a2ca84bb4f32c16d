"""The commands of the README and of deploy/, as printed, with a stranger on their network."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.doors import SERVER
from tests.support.replies import right_text, words
from tests.system.deploy import launches
from tests.system.deploy.files import DEPLOY, ROOT, read_yaml
from tests.system.hosts.parts import (
    DOOR,
    DP,
    ENGINE,
    NODE,
    OTHER,
    PD,
    STRANGER,
    heartbeats,
    recorder,
    refused,
    registration,
    requests_of,
    up,
)


def blocks_of(page):
    return re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


# A new block in the README makes this fail, until a test below runs it.
MAKE, DEMO_REQUEST, ONE_LEVEL, TWO_LEVELS, ASCEND = blocks_of("README.md")
COMMAND = re.compile(r"^(?:for .*?^done|(?:[^\n]*\\\n)*[^\n]+)$", re.DOTALL | re.MULTILINE)


def commands_in(block, hosts=()):
    """Yield each command, with the hosts that the latest comment such as `# On 10.0.0.1:` names."""
    for command in COMMAND.findall(block):
        if not command.startswith("#"):
            yield hosts, command
        elif where := re.match(r"# On (.*?):", command):
            hosts = where[1].split(" and ")


@pytest.fixture
def shell(network):
    """Return a function that starts the servers among some commands, and returns the others."""
    vllm = network.bin / "vllm"
    vllm.write_text(f'#!/bin/sh\nexec {sys.executable} {Path(__file__).with_name("vllm.py")} "$@"')
    vllm.chmod(0o755)

    def start_servers(commands):
        others = []
        for hosts, command in commands:
            assert hosts, command
            for host in map(network.host, hosts):
                if command.startswith(("curl", "lockstep")):
                    others.append((host, command))
                else:
                    host.start("bash", "-euc", f"{command}\nwait", env={"MODEL": "a-model"})
        return others

    return start_servers


async def check_cluster(network, members, door=DOOR, stranger=STRANGER):
    """A stranger is a client like any other, but its engine is refused."""
    theirs = recorder(network, stranger, heartbeats(f"{stranger}:8000", f"{door}:30002"))
    status = await network.host(door).until_status(
        PD, lambda it: len(up(it)) == members and it["serving"] and it["refused"]
    )
    assert refused(status) == {(stranger, "--register-port")}
    for number in range(4):
        body = {"prompt": (prompt := f"{number} {words(200)}"), "max_tokens": 3}
        code, answer = await network.host(stranger).http(f"{door}:{PD}/v1/completions", body)
        assert (code, answer["choices"][0]["text"]) == (200, right_text(prompt, 3))
    assert requests_of(theirs) == []


async def run(host, command):
    status, output = await host.run("bash", "-euc", command)
    assert status == 0, output
    return output


async def test_the_quick_start(network):
    assert [command.split()[:2] for _, command in commands_in(MAKE)] == [
        ["make", "demo"],
        ["make", "test"],
    ]
    host = network.host(DOOR)
    host.start("lockstep", "demo")
    await host.until_status(PD, lambda it: it["serving"])
    [(_, curl)] = commands_in(DEMO_REQUEST)
    output = await run(host, curl)
    assert "data: [DONE]" in output
    assert '"error"' not in output


async def test_one_prefiller_and_one_decoder(network, shell):
    [(host, curl), (_, check)] = shell(commands_in(ONE_LEVEL))
    await check_cluster(network, members=2)
    assert '"choices"' in await run(host, curl)
    await run(host, check)


async def test_two_levels(network, shell):
    prefiller = [one for one in commands_in(ONE_LEVEL) if one[0] == [ENGINE]]
    assert shell([*prefiller, *commands_in(TWO_LEVELS)]) == []
    await check_cluster(network, members=3)
    status = await network.host(DOOR).until_status(
        PD, lambda it: [one["transport"] for one in it["members"]] == ["http", "link", "link"]
    )
    assert up(status) == {f"{ENGINE}:8100", f"{NODE}:{DP}", f"{OTHER}:{DP}"}
    assert (await network.host(STRANGER).http(f"{NODE}:8200/health"))[0] == 0
    await run(network.host(DOOR), "lockstep check")


def test_the_ascend_page_has_the_readme_s_commands():
    assert list(commands_in(blocks_of("docs/ascend.md")[0])) == list(commands_in(ASCEND))


async def test_original_ascend_engines(network, shell):
    assert shell(commands_in(ASCEND)) == []
    impostor = recorder(network, OTHER, registration(f"{OTHER}:8000"))
    await network.host(NODE).until_status(DP, lambda it: it["refused"])
    sim = ("lockstep", "sim", "--connector", "ascend-simple", "--step-time", 0.005)
    prefiller = ("--host", ENGINE, "--ranks", 0, "--pd-proxy", f"{DOOR}:30002")
    ranks = ("--host", NODE, "--prefillers", 0, "--ranks", 16, "--kv-source", f"{ENGINE}:8100")
    network.host(ENGINE).start(*sim, *prefiller)
    network.host(NODE).start(
        *sim, *ranks, "--dp-proxy", f"{NODE}:30006", "--notify", f"{NODE}:30005"
    )
    await check_cluster(network, members=2)
    assert requests_of(impostor) == []


@pytest.mark.skipif(not SERVER, reason="neither valkey-server nor redis-server is installed")
async def test_the_compose_services(network):
    [config] = read_yaml(DEPLOY / "compose.yaml")["networks"]["default"]["ipam"]["config"]
    services, prefix = launches.compose(), config["subnet"].removesuffix("0/24")
    addresses = {name: f"{prefix}{number}" for number, name in enumerate([*services, "valkey"], 2)}
    network.set_names(addresses)
    _, *flags = shlex.split(launches.compose_services()["valkey"]["command"])
    network.host(addresses["valkey"]).start(SERVER, *flags)
    for name, launch in services.items():
        network.host(addresses[name]).start(*launch.argv_under(network.directory), env=launch.env)
    doors = [network.host(addresses[name]) for name in ("pd-proxy", "second-pd-proxy")]
    for door in doors:
        status = await door.until_status(PD, lambda it: len(up(it)) == 3 and it["serving"])
        assert status["refused"] == []
    await run(doors[0], "lockstep check")
    assert (await doors[0].http(f"127.0.0.1:{PD}/pause", {}))[0] == 200
    assert (await doors[1].http(f"127.0.0.1:{PD}/is_paused"))[1]["is_paused"]


async def test_the_systemd_units(network, shell):
    """Each unit has its example's settings, and its keys are filled in as the comments say."""
    engines = [one for one in commands_in(ONE_LEVEL) if one[0] == [ENGINE]]
    engines += [([NODE], command) for _, command in commands_in(TWO_LEVELS) if "vllm" in command]
    shell(engines)
    units = launches.systemd()
    for name, address in (("pd-proxy", DOOR), ("dp-proxy", NODE), ("lockstep-join", ENGINE)):
        env = {
            variable: variable.split("_", 2)[2].lower() + "-7f3a"
            if variable.endswith("_KEY")
            else value.replace("%S", str(network.directory))
            for variable, value in units[name].env.items()
        }
        env["LOCKSTEP_DP_API_KEY"] = "engine_api_key-7f3a"
        # A simulated engine listens on one address, so it cannot be probed on loopback.
        env["LOCKSTEP_JOIN_ENGINE"] = f"{ENGINE}:8100"
        network.host(address).start(*units[name].argv_under(network.directory), env=env)
    theirs = recorder(network, STRANGER, heartbeats(f"{STRANGER}:8000"))
    door = network.host(DOOR)
    await door.until_status(PD, lambda it: len(up(it)) == 2, "metrics_key-7f3a")

    url, body = f"{DOOR}:{PD}/v1/completions", {"prompt": words(200), "max_tokens": 3}
    assert (await door.http(url, body))[0] == 401
    _, answer = await door.http(url, body, ["x-api-key: api_key-7f3a"])
    assert answer["choices"][0]["text"] == right_text(words(200), 3)
    assert requests_of(theirs) == []
