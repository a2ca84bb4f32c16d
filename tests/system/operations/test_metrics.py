import pytest
from prometheus_client.parser import text_string_to_metric_families

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster
from tests.support.mock_engine import decoded, prefilled
from tests.support.waiting import until

STREAM = {"prompt": "a", "max_tokens": 20, "stream": True}


async def scrape(proxy):
    """A function that sums a series' samples with the given labels."""
    page = (await proxy.get("/metrics")).body.decode()
    samples = [one for family in text_string_to_metric_families(page) for one in family.samples]

    def value(name, **labels):
        named = [one for one in samples if one.name == f"lockstep_{name}"]
        assert named, name
        return sum(one.value for one in named if labels.items() <= one.labels.items())

    return value


async def test_requests_are_counted_by_outcome_on_both_proxies(rig):
    cluster = await start_cluster(rig, "nixl", "--max-attempts", 2, way="link")
    pd, [dp], [decoder] = cluster.pd, cluster.nodes, cluster.decoders
    for body in (STREAM, {"prompt": "a", "max_tokens": 7}, b"{", {"prompt": "a", "model": "none"}):
        await pd.post(body)
    decoder.routes.faults.add(Fault("refuse", times=2))
    assert (await pd.post()).status == 500
    value = await scrape(pd)
    outcomes = {
        name: value("requests_total", outcome=name) for name in ("ok", "client_error", "error")
    }
    assert outcomes == {"ok": 2, "client_error": 2, "error": 1}
    assert value("retries_total") == 1
    for proxy in (pd, dp):
        value = await scrape(proxy)
        assert value("output_tokens_total") in (27, 28)
        assert value("time_to_first_token_seconds_count", streamed="true") == 1
        assert value("time_per_output_token_seconds_count") == 1
        assert (await proxy.status())["recent"]["first_token_ms"]["p50"] > 0


@pytest.mark.parametrize(("slow", "phase"), [("prefillers", "prefill"), ("decoders", "hand_off")])
async def test_the_wait_for_a_first_token_is_put_down_to_its_phase(
    rig, slow, phase, skipping_clock
):
    cluster = await start_cluster(rig, "nixl")
    getattr(cluster, slow)[0].routes.faults.add(Fault("delay", seconds=0.3))
    await cluster.pd.post(STREAM)
    value = await scrape(cluster.pd)
    assert value("first_token_phase_seconds_sum", phase=phase) >= 0.29
    whole = value("time_to_first_token_seconds_sum")
    assert value("first_token_phase_seconds_sum") == pytest.approx(whole)


async def test_a_wait_for_a_slot_is_the_queues(rig):
    cluster = await start_cluster(rig, "nixl", "--max-per-rank", 1)
    cluster.decoders[0].routes.faults.add(Fault("hang"))
    first = cluster.pd.posting(STREAM)
    await until(lambda: cluster.decoded("open"))
    second = cluster.pd.posting(STREAM)
    await cluster.pd.until_status(lambda status: status["waiting"]["decoder"])
    assert (await scrape(cluster.pd))("queued_requests", role="decode") == 1
    first.cancel()
    await second
    value = await scrape(cluster.pd)
    assert value("first_token_phase_seconds_sum", phase="queue") > 0.001
    assert value("requests_total", outcome="client_left") == 1


async def test_the_slow_member_shows(rig, skipping_clock):
    cluster = await start_cluster(rig, "nixl", decoders=2)
    slow = cluster.decoders[1]
    slow.routes.faults.add(Fault("delay", seconds=1, after_tokens=5))
    for _ in cluster.decoders:
        await cluster.pd.post(STREAM)
    value = await scrape(cluster.pd)
    assert value("member_timed_units_total", member=slow.address) in (19, 20)
    assert value("member_timed_seconds_total", member=slow.address) >= 0.9
    members = [one for one in (await cluster.pd.status())["members"] if one["role"] == "decode"]
    assert max(members, key=lambda member: member["recent_ms"])["address"] == slow.address


async def test_step_sync_shows_on_the_node_and_at_the_front_door(rig):
    pd = await rig.pd()
    dp = await rig.node(3, pd=pd, step_time=0.01)
    await dp.post(STREAM)
    value = await scrape(dp)
    assert value("idle_requests_total") >= 40
    assert value("rank_steps_total", kind="busy") in (19, 20)
    assert value("wake_up_delay_seconds_count") >= 10

    def idle_steps(status):
        return sorted(rank["idle_steps"] // 20 for rank in status["members"][0]["ranks"])

    await pd.until_status(lambda status: idle_steps(status) == [0, 1, 1])


async def test_load_shows_by_rank_and_series_leave_with_their_member(rig):
    cluster = await start_cluster(rig, "nixl", "--decode-policy", "barrier", way="link", decoders=2)
    pd, [dp] = cluster.pd, cluster.nodes
    for decoder in cluster.decoders:
        decoder.routes.faults.add(Fault("hang"))
    posting = pd.posting({"prompt": [1] * 500, "stream": True})
    await until(lambda: cluster.decoded("open"))
    assert (await scrape(pd))("rank_context_tokens", member=dp.address) == 500
    assert [(await scrape(proxy))("imbalance_ratio") for proxy in (pd, dp)] == [2, 2]
    posting.cancel()
    await dp.stop()
    await pd.until_serving(False)
    assert dp.address not in (await pd.get("/metrics")).body.decode()


async def test_under_round_robin_a_ranks_load_is_what_its_node_says(rig):
    ranks, prefiller = [await rig.mock() for _ in range(2)], await rig.mock(prefilled)
    pd = await rig.pd("--prefill", prefiller.address)
    dp = await rig.dp(*(f"--rank={rank.address}" for rank in ranks), "--heartbeat", 0.05, pd=pd)
    await pd.until_serving()
    # The node's turn moves on, and the front door's does not.
    direct = dp.posting()
    decoded(await ranks[0].next_request())
    await direct
    posting = pd.posting({"prompt": [1] * 500, "stream": True})
    await ranks[1].next_request()
    await pd.until_status(
        lambda s: [rank["tokens"] for rank in s["members"][1]["ranks"]] == [0, 500]
    )
    assert (await scrape(pd))("rank_context_tokens", rank=ranks[1].address) == 500
    posting.cancel()
