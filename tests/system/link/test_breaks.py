"""A link whose connection goes silent, or whose own code fails."""

import asyncio
import logging

import pytest

from dp_proxy.link.session import Session
from lockstep_cli.local_cluster import free_port
from pd_proxy.link.client import LinkClient
from tests.support.mock_engine import decoded, prefilled
from tests.support.network import TO_CLIENT, TO_SERVER, Relay, shorten_timers
from tests.support.replies import event
from tests.support.waiting import until
from tests.system.link.test_link import linked_rank, open_stream


@pytest.fixture
async def pd(rig):
    return await rig.pd("--prefill", (await rig.mock(prefilled)).address, "--max-attempts", 1)


def fail_once(monkeypatch, owner, method):
    def fail(*arguments):
        monkeypatch.setattr(owner, method, real)
        raise RuntimeError("a bug")

    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, fail)


def take_error(caplog):
    assert [r.exc_info[1].args for r in caplog.records if r.levelno == logging.ERROR] == [
        ("a bug",)
    ]
    caplog.clear()


@pytest.mark.parametrize("ways", [TO_SERVER, TO_CLIENT], ids=str)
async def test_both_ends_give_up_a_link_that_is_silent_one_way(rig, pd, monkeypatch, ways):
    shorten_timers(monkeypatch)
    rank, port, link_port = await rig.mock(), free_port(), free_port()
    async with Relay(link_port, "127.0.0.2") as relay, Relay(port, "127.0.0.2"):
        flags = ("--port", port, "--advertise", f"127.0.0.2:{port}", "--link-port", link_port)
        dp = await rig.dp("--rank", rank.address, *flags, pd=pd)
        dp.url = f"http://127.0.0.1:{port}"
        await pd.until_decoders_use("link")
        reader, writer, request = await open_stream(pd, rank)
        relay.silence(ways, new_too=False)
        async with asyncio.timeout(10):
            await reader.readuntil(b"broke")
            await request.closed.wait()
        writer.close()
        await pd.until_decoders_use("link")
        rank.answer = decoded
        assert (await pd.post()).texts == ["decoded"]


@pytest.mark.parametrize(("owner", "method"), [(LinkClient, "_deliver"), (Session, "receive")])
async def test_a_batch_that_we_fail_on_ends_its_requests(
    rig, pd, monkeypatch, caplog, owner, method
):
    rank = await linked_rank(rig, pd)
    reader, writer, request = await open_stream(pd, rank)
    fail_once(monkeypatch, owner, method)
    request.chunk(event(1))
    if owner is Session:
        assert (await pd.post()).status == 502
    await asyncio.wait_for(reader.readuntil(b"broke"), 10)
    writer.close()
    take_error(caplog)
    await pd.until_decoders_use("link")


async def test_a_dp_proxy_stops_if_it_can_no_longer_ping(rig, pd, monkeypatch):
    rank = await linked_rank(rig, pd)
    _, writer, _ = await open_stream(pd, rank)
    fail_once(monkeypatch, Session, "drop_slow_uploads")
    await until(rank.dp.task.done)
    with pytest.raises(ExceptionGroup) as failure:
        await rank.dp.stop()
    assert failure.group_contains(RuntimeError, match="a bug")
    writer.close()
