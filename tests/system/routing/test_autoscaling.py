"""The metrics that an autoscaler reads."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.mock_engine import decoded, prefilled
from tests.support.waiting import until
from tests.system.routing.test_through_proxies import front_door, ids


async def value(pd, name, role):
    families = text_string_to_metric_families((await pd.get("/metrics")).body.decode())
    samples = (one for family in families for one in family.samples if one.name == name)
    return next((one.value for one in samples if one.labels["role"] == role), None)


@pytest.mark.parametrize("way", ["named", "link"])
async def test_kv_use_and_waiting_requests_come_from_the_engines(rig, way):
    ranks = [await rig.mock(decoded) for _ in range(3)]
    for rank, (use, waiting) in zip(ranks, [(0.25, 1), (0.75, 2)], strict=False):
        page = f"vllm:kv_cache_usage_perc {use}\nvllm:num_requests_waiting {waiting}\n"
        rank.pages["/metrics"] = page.encode()
    pd = await front_door(rig, way, [ranks])

    async def has_read_both():
        return await value(pd, "lockstep_engine_waiting_requests", "decode") == 3

    await until(has_read_both)
    assert await value(pd, "lockstep_kv_usage_ratio", "decode") == 0.5
    assert await value(pd, "lockstep_kv_usage_ratio", "prefill") is None
    assert await value(pd, "lockstep_serving_ranks", "decode") == 3


async def test_queued_prefill_grows_with_open_and_waiting_prompts(rig):
    prefiller, decoder = await rig.mock(), await rig.mock(decoded)
    members = ("--prefill", prefiller.address, "--decode", decoder.address)
    pd = await rig.pd(*members, "--max-per-prefiller", 2)
    await pd.until_serving()
    seconds, postings = [], []
    for count in range(1, 4):
        postings.append(pd.posting(ids(10_000)))
        await pd.until_status(lambda status, count=count: status["in_flight"] == count)
        await until(lambda count=count: len(prefiller.requests) == min(2, count))
        seconds.append(await value(pd, "lockstep_queued_prefill_seconds", "prefill"))
    assert 0 < 2 * seconds[0] == seconds[1] < seconds[2]
    for posting in postings:
        prefilled(await prefiller.next_request())
        await posting
    assert await value(pd, "lockstep_queued_prefill_seconds", "prefill") == 0
