import asyncio
from dataclasses import dataclass

import pytest
import zmq

from lockstep_cli import cli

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
        assert self.status == 1
        [line] = self.err.splitlines()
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
