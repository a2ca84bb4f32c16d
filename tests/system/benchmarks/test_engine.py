"""The benchmarks' engine must look healthy, or they would measure the proxy's recovery."""

import random
from dataclasses import replace

import pytest

from benchmarks.relay import cpu, loads
from benchmarks.relay.cases import CASES
from benchmarks.relay.client import Fetcher, Timings
from benchmarks.relay.requests import User
from benchmarks.relay.shapes import SHAPES
from benchmarks.relay.subjects import Stage
from lockstep_cli.local_cluster import LocalCluster


@pytest.mark.parametrize("path", cpu.PATHS)
async def test_every_case_is_answered_rightly_at_the_first_try(path):
    async with LocalCluster() as cluster:
        comparison = cpu.Comparison(await Stage.start(cluster, step_time=0.001), baseline=None)
        for name, case in CASES.items():
            small = replace(case, tokens=min(case.tokens, 25), at_once=1, each=2, ordinary=None)
            result = await comparison.measure(replace(small, router_serves_it=False), path, 1)
            assert name.startswith(("agent", "choices")) or not result.local_shares


async def test_a_timed_stream_is_handed_off_at_the_first_try():
    async with LocalCluster() as cluster:
        subject = await (await Stage.start(cluster, step_time=0.001)).front_door(over_link=False)
        for size in (loads.PROMPT_BYTES, 400_000):
            await loads.one_at_a_time(subject, size, 5, 1, timings := Timings())
            assert len(timings.first_token) == 1
        assert (await cluster.get(subject.front_door, "/status"))["recovery"]["retries"] == 0


async def test_a_reply_that_lacks_an_event_or_is_another_requests_is_wrong():
    user = User(SHAPES["chat"], 100, random.Random(0))
    request, other = user.ask(10), user.ask(10)
    async with LocalCluster() as cluster:
        stage = await Stage.start(cluster, step_time=0.001)
        client = await Fetcher.connect(stage.no_proxy.port, None)
        reply = await client.fetch(request)
        client.close()
    assert request.is_answered_by(reply)
    assert not other.is_answered_by(reply)
    events = reply.split(b"\n\n")
    for lost in range(1, len(events) - 1):
        assert not request.is_answered_by(b"\n\n".join(events[:lost] + events[lost + 1 :]))
