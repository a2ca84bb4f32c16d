"""One end of the link is killed or frozen."""

import asyncio
import signal

import pytest

from lockstep_cli.local_cluster import LocalCluster
from tests.support.mock_engine import decoded, prefilled
from tests.support.replies import event
from tests.support.rig import Client


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("victim", ["pd", "dp"])
async def test_the_other_end_notices(rig, victim, how):
    prefiller, rank = await rig.mock(prefilled), await rig.mock()
    async with LocalCluster() as cluster:
        pd = cluster.pd_proxy("--prefill", prefiller.address)
        dp = cluster.dp_proxy(pd, "--rank", rank.address)
        await cluster.wait_until(pd)
        front_door = Client(cluster.http, pd.port)
        await front_door.until_decoders_use("link")
        reader, writer = await front_door.connect()
        request = await rank.next_request()
        request.start_stream()
        request.chunk(event(0))
        await reader.readuntil(event(0))

        process = (pd if victim == "pd" else dp).process
        process.send_signal(how)
        try:
            async with asyncio.timeout(10):
                if victim == "pd":
                    await request.closed.wait()
                else:
                    await reader.readuntil(b"the link to a decoder broke")
        finally:
            process.send_signal(signal.SIGCONT)

        if how == signal.SIGSTOP:
            # Once it thaws, it ends its half of the request too, and the link is made anew.
            async with asyncio.timeout(10):
                await request.closed.wait()
                await reader.readuntil(b"\r\n0\r\n\r\n")
            await front_door.until_decoders_use("link")
            rank.answer = decoded
            assert (await front_door.post()).texts == ["decoded"]
        writer.close()
