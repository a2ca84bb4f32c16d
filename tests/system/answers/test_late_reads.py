"""KV that was read after its lease reaches no client, through any front door."""

import asyncio

import pytest

from engine_sim.faults import Fault
from tests.support.clock import advance
from tests.support.cluster import start_cluster, stat
from tests.support.mock_engine import KV_PARAMS, decoded
from tests.support.replies import question, right_answer, words
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES
from tests.support.waiting import until
from tests.system.fleet.parts import all_up

pytestmark = pytest.mark.usefixtures("skipping_clock")

LEASE = 1.5
TEXT = words(60)
STREAMED = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


async def is_right(pd, path=CHAT, stream=False):
    answer = await pd.post(question(path, TEXT, stream=stream), path)
    return answer.texts == [right_answer(path, TEXT)]


@pytest.mark.parametrize("connector", ["nixl", "ascend-mooncake"])
async def test_no_other_front_door_finds_what_was_read_too_late(rig, connector):
    cluster = await start_cluster(rig, connector, "--kv-lease", LEASE, kv_lease=LEASE)
    [prefiller], [decoder] = cluster.prefillers, cluster.decoders
    # This door is told of a far longer lease and hears no counter, so it lets the late read happen.
    blind = await rig.mock()
    members = ("--connector", connector, "--decode", decoder.address)
    first = await rig.pd(*members, "--prefill", blind.address)
    await all_up(first)
    decoder.routes.faults.add(Fault("late_read"))
    posting = first.posting(question(CHAT, TEXT), CHAT)
    prefill = await blind.next_request()
    prefill.reply((await prefiller.client.post(prefill.json, CHAT)).body)
    assert (await posting).texts != [right_answer(CHAT, TEXT)]

    assert await is_right(cluster.pd)
    await first.stop()
    await first.start("--prefill", prefiller.address)
    await blind.stop()
    await first.until_status(lambda s: sorted(m["state"] for m in s["members"]).count("up") == 2)
    assert await is_right(first)
    await first.stop()


@STREAMED
@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize("flags", [("--kv-lease", LEASE), ()], ids=["known", "assumed too long"])
async def test_a_stepping_decoder_reads_one_request_late(rig, way, stream, flags):
    cluster = await start_cluster(rig, "nixl", *flags, way=way, kv_lease=LEASE)
    decoder = cluster.decoders[0]
    occupant = decoder.client.posting(question(CHAT, "b", 100_000, True), CHAT)
    await until(lambda: cluster.decoded("running"))
    decoder.routes.faults.add(Fault("late_read"))
    assert await is_right(cluster.pd, stream=stream)
    assert await is_right(cluster.pd, stream=stream)
    assert cluster.prefilled("kv_expired") == 1
    occupant.cancel()
    await cluster.pd.stop()


async def test_a_count_that_keeps_rising_costs_one_more_prefill_and_no_request(rig):
    def rise(request):
        count = len(prefiller.requests) + len(decoder.requests)
        prefiller.pages["/metrics"] = b"vllm:nixl_num_notifications_after_expiry_total %d\n" % count

    async def slowly(request):
        await advance(0.3)  # half of the lease, from which a hand-off counts as slow
        rise(request)
        decoded(request)

    prefiller = await rig.mock(lambda request: request.reply({"kv_transfer_params": KV_PARAMS}))
    tasks = []
    decoder = await rig.mock(lambda request: tasks.append(asyncio.create_task(slowly(request))))
    rise(None)
    flags = ("--prefill", prefiller.address, "--decode", decoder.address, "--max-attempts", 1)
    pd = await rig.pd(*flags, "--kv-lease", 0.5)
    await all_up(pd)
    assert (await pd.post()).texts == ["decoded"]
    first, last = decoder.requests[0].json, decoder.requests[-1].json
    assert ("kv_transfer_params" in first, "kv_transfer_params" in last) == (True, False)
    assert first["cache_salt"] != last["cache_salt"]
    assert (await pd.status())["local_prefills"]["doubted_kv"] == 1


@pytest.mark.parametrize(
    "said", [{"remote_kv_lease_duration": 1.5}, {"remote_lease_extension": 1}], ids=str
)
async def test_the_lease_that_a_prefiller_reports_beats_the_assumed_one(rig, said, caplog):
    prefiller = await rig.mock(lambda it: it.reply({"kv_transfer_params": KV_PARAMS | said}))
    decoder = await rig.mock()
    pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder.address)
    await all_up(pd)
    posting = pd.posting({"prompt": "a", "stream": True})
    await (await decoder.next_request()).closed.wait()
    assert "lease of 1.5 s may have run out" in caplog.text
    (await decoder.next_request()).reply({"error": {"message": "no"}}, 400)
    assert (await posting).status == 400


async def test_a_decoder_that_checks_the_lease_itself_keeps_its_cache(rig):
    said = {"remote_lease_extension": 1, "remote_blocks_expiry_time": 5.0}
    prefiller = await rig.mock(lambda it: it.reply({"kv_transfer_params": KV_PARAMS | said}))
    decoder = await rig.mock()
    pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder.address)
    await all_up(pd)
    posting = pd.posting({"prompt": "a", "stream": True})
    first, second = await decoder.next_request(), await decoder.next_request()
    assert first.json["cache_salt"] == second.json["cache_salt"]
    second.reply({"error": {"message": "no"}}, 400)
    await posting


@pytest.mark.parametrize(("version", "prefills"), [("0.26", 0), ("0.32", 1)])
async def test_no_kv_is_pulled_on_a_route_that_would_drop_the_salt(rig, version, prefills):
    cluster = await start_cluster(rig, "nixl", version=version)
    assert await is_right(cluster.pd, MESSAGES)
    assert stat(cluster.prefillers, "requests") == [prefills]
    assert await is_right(cluster.pd, COMPLETIONS)
    assert stat(cluster.prefillers, "requests") == [prefills + 1]


@pytest.mark.parametrize("is_frozen", [True, False])
async def test_a_rank_without_metrics_must_show_that_it_steps(rig, is_frozen):
    prefiller = await rig.mock(lambda it: it.reply({"kv_transfer_params": KV_PARAMS}))
    decoder = await rig.mock()
    if is_frozen:
        decoder.answer_question = lambda request: None
    flags = ("--prefill", prefiller.address, "--decode", decoder.address)
    pd = await rig.pd(*flags, "--kv-lease", 2 * LEASE)
    await all_up(pd)
    posting = pd.posting()
    request = await decoder.next_request()
    if is_frozen:
        request = await decoder.next_request()
    else:
        await until(lambda: len(decoder.questions) > 14)  # each look is a twelfth of the lease
    decoded(request)
    assert (await posting).texts == ["decoded"]
    assert ("kv_transfer_params" in request.json) == (not is_frozen)
    assert (await pd.status())["recovery"]["ejections"] == 0


async def test_an_unrelated_expiry_costs_no_other_request_its_work(rig):
    expired = b"vllm:nixl_num_kv_expired_reqs_total %d\n"
    prefiller = await rig.mock(lambda it: it.reply({"kv_transfer_params": KV_PARAMS}))
    prefiller.pages["/metrics"], decoder = expired % 0, await rig.mock()
    pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder.address)
    await all_up(pd)
    local, its_leg = pd.posting({"prompt": ["a", "b"]}), await decoder.next_request()
    slow, slow_leg = pd.posting(), await decoder.next_request()
    await advance(1.1)  # a hand-off counts as slow after a second
    prefiller.pages["/metrics"] = expired % 1
    decoded(slow_leg)
    decoded(await decoder.next_request())
    await slow
    decoded(its_leg)
    assert ((await local).status, len(decoder.requests)) == (200, 3)
