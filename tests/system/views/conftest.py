import asyncio
from dataclasses import dataclass

import pytest
import yaml
import zmq

from engine_sim.faults import Fault
from lockstep_cli import cli
from tests.support.rig import PATIENT
from tests.support.waiting import until
from tests.system.tenants.parts import HIGH, LOW, send, tenants, until_tokens

HOSTILE = "[bold]a[/oops] :smile: <img src=x onerror=alert(1)> \x1b[2J\x9b\u202e\nz"


@dataclass
class Result:
    status: int
    out: str
    err: str

    def row(self, address):
        """The words of the tree's row for that member or rank, from its address on."""
        rows = [line.partition("── ")[2].split() for line in self.out.splitlines()]
        [row] = [row for row in rows if row[:1] == [address]]
        return row

    @property
    def error(self):
        """Its one line, apart from the warning for a drain of the last decoder."""
        assert self.status == 1
        [line] = [one for one in self.err.splitlines() if "that was the last" not in one]
        return line


class Command:
    """Runs `lockstep` in a thread, so that the proxies in the test's own loop can answer it."""

    def __init__(self, capsys):
        self._capsys = capsys
        self._out = self._err = ""

    async def __call__(self, *arguments):
        self._out = self._err = ""
        status = await asyncio.to_thread(cli.main, [str(word) for word in arguments])
        return Result(status, self.printed(), self._err)

    def printed(self):
        out, err = self._capsys.readouterr()
        self._out += out
        self._err += err
        return self._out


@pytest.fixture
def lockstep(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return Command(capsys)


@pytest.fixture
async def pd(rig):
    """A front door with a prefiller, and a group of two nodes with two ranks each."""
    pd = await rig.pd()
    pd.prefiller = await rig.sim("prefill", pd_proxy=pd.register)
    pd.nodes = await rig.group(2, 2, "--heartbeat", 0.1, pd=pd, name="blue")
    await pd.until_members({member.address: "up" for member in (pd.prefiller, *pd.nodes)})
    return pd


@pytest.fixture
async def fleet(rig, tmp_path):
    """Two deployments. One has a decoder that does not pull, and has lost a prefiller. The other is
    paused, and holds a request. The latest reload was refused.
    """
    prefiller = await rig.sim("prefill", model="big", version="0.32")
    decoder = await rig.sim("decode", model="big", version="0.32", connector="none")
    plain = [
        await rig.sim("decode", model="small", version=version, connector="none")
        for version in ("0.32", "0.35")
    ]
    deployments = {
        "big": {"prefill": [prefiller.address], "decode": [decoder.address]},
        "small": {"connector": "none", "decode": [engine.address for engine in plain]},
    }
    config = tmp_path / "lockstep.yaml"
    config.write_text(yaml.safe_dump({"deployments": deployments}))
    pd = await rig.pd("--config", config, "--lease", 0.2)
    pd.decoder, pd.plain, pd.lost = decoder, plain, await rig.mock()
    await pd.until_members({engine.address: "up" for engine in (prefiller, decoder, *plain)})
    await rig.peer(zmq.DEALER, pd.register).send(
        type="STANDBY", role="P", http_address=pd.lost.address, deployment="big"
    )
    config.write_text("prot: 1")
    assert (await pd.post(path="/reload")).status == 400
    assert (await pd.post(path="/pause?deployment=small")).status == 200
    body = {"model": "small", "prompt": "a"}
    held = pd.posting(body, headers={"X-Request-Id": "held-1"}, timeout=PATIENT)

    async def all_is_noticed():
        await pd.post({"model": "big", "prompt": "a b c d", "max_tokens": 1})
        status = await pd.status()
        kinds = {finding["kind"] for finding in status["deployments"][0]["findings"]}
        states = {m["state"] for m in status["members"] if m["deployment"] == "small"}
        return (kinds, states) == ({"lost", "kv_not_pulled"}, {"down"})

    await until(all_is_noticed)
    yield pd
    await pd.post(path="/resume")
    assert (await held).status == 200
    await pd.stop()  # the rig would wait for the KV that nobody has pulled


@pytest.fixture
async def pd_with_tenants(rig, tmp_path):
    """A chat has finished, and another has suspended a batch stream. `batch` has met its limit."""
    engine = await rig.sim("decode", connector="none")
    config = {"connector": "none", "decode": [engine.address], "preempt": True, "max-per-rank": 1}
    config |= tenants(batch=LOW | {"weight": 2.5, "max-concurrent": 1}, chat=HIGH)
    (path := tmp_path / "lockstep.yaml").write_text(yaml.safe_dump(config))
    pd = await rig.pd("--config", path)
    await pd.until_serving()
    assert (await send(pd, "chat", "a b c", 5)).status == 200
    for _ in range(2):
        engine.routes.faults.add(Fault("hang", after_tokens=2))
    held = [send(pd, "batch", "d", 60, stream=True)]
    await until_tokens([engine], 7)
    held.append(send(pd, "chat", "e", 60, stream=True))
    await pd.until_status(lambda status: any(one["suspended"] for one in status["tenants"]))
    assert (await send(pd, "batch")).status == 429
    yield pd
    for request in held:
        request.cancel()
    await asyncio.wait(held)


@pytest.fixture
async def pd_in_a_rotation(rig, tmp_path):
    """`chat` has used only the older of its two keys. `batch` has waited 0.3 s for its token."""
    engine = await rig.sim("decode", connector="none")
    config = {"connector": "none", "decode": [engine.address]}
    config |= tenants(batch=LOW, chat=HIGH | {"keys": ["chat label=old", "next label=new"]})
    (path := tmp_path / "lockstep.yaml").write_text(yaml.safe_dump(config))
    pd = await rig.pd("--config", path)
    await pd.until_serving()

    async def send_both():
        engine.routes.faults.add(Fault("delay", seconds=0.3))
        for tenant in ("batch", "chat"):
            assert (await send(pd, tenant, stream=True)).status == 200

    pd.send_both = send_both
    return pd


@pytest.fixture
async def pd_with_a_hostile_member(rig):
    pd, engine = await rig.pd(), await rig.mock()
    await rig.peer(zmq.DEALER, pd.register).send(
        type="STANDBY",
        role="D",
        http_address=engine.address,
        reason=HOSTILE,
        group={"name": "[red]<b>g", "port": engine.port},
        ranks=[{"address": "[/]<i>r", "state": "<u>\x1b"}],
    )
    await pd.until_members({engine.address: "standby"})
    return pd
