"""The books and the policies over real sockets, with members that are named or that register."""

import asyncio

import pytest
import zmq

from tests.support.mock_engine import KV_PARAMS, decoded, prefilled
from tests.support.replies import END
from tests.support.rig import MESSAGES
from tests.support.waiting import until

EVENT = (
    b'data: {"choices":[{"index":0,"text":"data: x","finish_reason":null,"token_ids":null}]}\n\n'
)
FULL = b'vllm:kv_cache_usage_perc{engine="0"} 0.97\n'


@pytest.fixture(params=["named", "link", "http"])
def way(request):
    return request.param


@pytest.fixture
async def postings(rig):
    """Requests that are left open."""
    tasks = []
    yield tasks
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def ids(count, **fields):
    return {"prompt": [1] * count, "max_tokens": 1, **fields}


def counts(ranks):
    return [len(rank.requests) for rank in ranks]


async def front_door(rig, way, nodes, *flags, prefill=prefilled):
    """`nodes` are lists of ranks."""
    flags = ("--prefill", (await rig.mock(prefill)).address, *flags)
    if way == "named":
        pd = await rig.pd(*flags, *(f"--decode={rank.address}" for node in nodes for rank in node))
    else:
        pd = await rig.pd(*flags, "--link", "http" if way == "http" else "auto")
        pd.nodes = [await rig.dp(*(f"--rank={r.address}" for r in node), pd=pd) for node in nodes]
        await pd.until_status(lambda status: len(status["members"]) == len(nodes) + 1)
        await pd.until_decoders_use(way)
    await pd.until_status(lambda status: {m["state"] for m in status["members"]} == {"up"})
    return pd


async def place(proxy, body, ranks, postings):
    """Send a request and leave it open. Returns the number of the rank that got it."""
    before = counts(ranks)
    postings.append(proxy.posting(body))
    await until(lambda: counts(ranks) != before)
    return [now - then for now, then in zip(counts(ranks), before, strict=True)].index(1)


def decode_tokens(status):
    return sum(member["tokens"] for member in status["members"] if member["role"] != "prefill")


@pytest.mark.parametrize("policy", ["round-robin", "least-requests", "least-tokens"])
async def test_a_burst_lands_evenly_on_nodes_of_different_sizes(rig, way, policy, postings):
    ranks = [await rig.mock() for _ in range(4)]
    pd = await front_door(rig, way, [ranks[:3], ranks[3:]], "--decode-policy", policy)
    postings += [pd.posting(ids(10, stream=True)) for _ in range(32)]
    await until(lambda: sum(counts(ranks)) == 32)
    assert counts(ranks) == [8] * 4


async def test_least_tokens_goes_by_context(rig, way, postings):
    ranks = [await rig.mock() for _ in range(2)]
    pd = await front_door(rig, way, [ranks], "--decode-policy", "least-tokens")
    places = [await place(pd, ids(size), ranks, postings) for size in (10_000, 1000, 1000, 1000)]
    assert places == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("policy", "places"), [("least-tokens", [0, 1, 1]), ("least-requests", [0, 1, 0])]
)
async def test_a_dp_proxy_has_policies_of_its_own(rig, postings, policy, places):
    ranks = [await rig.mock() for _ in range(2)]
    dp = await rig.dp(*(f"--rank={rank.address}" for rank in ranks), "--policy", policy)
    await dp.until_serving()
    assert [await place(dp, ids(size), ranks, postings) for size in (9000, 10, 10)] == places


async def test_barrier_gathers_long_contexts(rig, postings):
    ranks = [await rig.mock() for _ in range(4)]
    pd = await front_door(rig, "link", [ranks[:2], ranks[2:]], "--decode-policy", "barrier")
    sizes = (20_000, 100, 100, 100, 19_000, 100)
    groups = [await place(pd, ids(size), ranks, postings) // 2 for size in sizes]
    assert [group == groups[0] for group in groups] == [size > 100 for size in sizes]


async def test_barrier_takes_the_nodes_of_a_group_for_one(rig, postings):
    ranks, prefiller = [await rig.mock() for _ in range(4)], await rig.mock(prefilled)
    pd = await rig.pd("--prefill", prefiller.address, "--decode-policy", "barrier")
    nodes = [
        await rig.dp("--rank", rank.address, "--group", name, "--group-nodes", 2, pd=pd)
        for rank, name in zip(ranks, "aabb", strict=True)
    ]
    await pd.until_members({member.address: "up" for member in (prefiller, *nodes)})
    groups = [await place(pd, ids(size), ranks, postings) // 2 for size in (20_000, 99, 99, 99)]
    assert groups[1:] == [1 - groups[0]] * 3


@pytest.mark.parametrize("per_write", [1, 50])
async def test_the_prefillers_count_grows_as_tokens_stream(rig, way, postings, per_write):
    def counted(request):
        request.reply({"usage": {"prompt_tokens": 4321}, "kv_transfer_params": KV_PARAMS})

    rank = await rig.mock()
    pd = await front_door(rig, way, [[rank]], prefill=counted)
    postings.append(pd.posting({"prompt": "short", "stream": True}))
    request = await rank.next_request()
    request.start_stream()
    for _ in range(200 // per_write):
        request.chunk(EVENT * per_write)
        await pd.status()
    for proxy in (pd, *getattr(pd, "nodes", ())):
        await proxy.until_status(lambda status: decode_tokens(status) == 4321 + 200)
    request.end_stream(END)


async def test_a_reply_that_is_not_streamed_is_taken_to_grow_up_to_its_limit(rig, way, postings):
    pd = await front_door(rig, way, [[await rig.mock()]])
    postings.append(pd.posting(ids(100, max_tokens=25)))
    await pd.until_status(lambda status: decode_tokens(status) == 125)


async def test_front_doors_see_each_others_load_and_count_their_own_once(rig, postings):
    ranks, prefiller = [await rig.mock() for _ in range(2)], await rig.mock(prefilled)
    flags = ("--prefill", prefiller.address, "--decode-policy", "least-tokens")
    first, second = await rig.pd(*flags), await rig.pd(*flags)
    await rig.dp(*(f"--rank={r.address}" for r in ranks), "--pd-proxy", second.register, pd=first)
    for pd in (first, second):
        await pd.until_serving()
    heavy = await place(first, ids(10_000, stream=True), ranks, postings)
    await second.until_status(lambda status: decode_tokens(status) == 10_000)
    for _ in range(3):
        assert await place(second, ids(100, stream=True), ranks, postings) == 1 - heavy
    for pd in (first, second):
        await pd.until_status(lambda status: decode_tokens(status) == 10_300)


async def test_a_load_report_that_makes_no_sense_is_ignored(rig):
    pd, node = await rig.pd(), await rig.mock()
    await rig.peer(zmq.DEALER, pd.register).send(
        type="D",
        http_address=node.address,
        ranks=[{"address": "r:1", "state": "up"}],
        load={"r:1": {"by_sender": {"x": [1, -5]}}},
    )
    assert decode_tokens(await pd.until_members({node.address: "up"})) == 0


@pytest.mark.parametrize("policy", ["round-robin", "least-tokens"])
async def test_gauges_keep_work_off_a_nearly_full_rank(rig, way, policy):
    full, other = ranks = [await rig.mock(decoded) for _ in range(2)]
    full.pages["/metrics"] = FULL
    pd = await front_door(rig, way, [ranks], "--decode-policy", policy)

    async def share_of_full():
        before = len(full.requests)
        for _ in range(6):
            assert (await pd.post(ids(10))).status == 200
        return len(full.requests) - before

    async def has_share(share):
        return await share_of_full() == share

    await until(lambda: has_share(0))
    full.pages["/metrics"] = FULL.replace(b"0.97", b"0.2")
    await until(lambda: has_share(3))
    assert other.requests


async def test_barrier_chooses_which_waiting_request_to_admit(rig, postings):
    ranks = [await rig.mock() for _ in range(2)]
    pd = await front_door(rig, "link", [ranks], "--decode-policy", "barrier", "--max-per-rank", 1)
    await place(pd, ids(9000), ranks, postings)
    freed = ranks[await place(pd, ids(10), ranks, postings)]
    for waiting, size in enumerate((30_000, 20, 8000), start=1):
        postings.append(pd.posting(ids(size)))
        await pd.until_status(lambda status, n=waiting: status["waiting"]["decoder"] == n)
    sizes = []
    for _ in range(4):
        sizes.append(len((request := await freed.next_request()).json["prompt"]))
        decoded(request)
    assert sizes == [10, 8000, 20, 30_000]


async def prefill_cluster(rig, policy, answer, registered=False):
    prefillers, decoder = [await rig.mock(answer) for _ in range(3)], await rig.mock(decoded)
    named = [] if registered else [f"--prefill={one.address}" for one in prefillers]
    pd = await rig.pd("--prefill-policy", policy, "--decode", decoder.address, *named)
    for prefiller in prefillers if registered else ():
        await rig.join("prefill", prefiller.address, pd, flags=("--heartbeat", "0.05"))
    await pd.until_members({engine.address: "up" for engine in (*prefillers, decoder)})
    return pd, prefillers


async def test_a_prefiller_is_charged_only_while_it_computes(rig, postings):
    pd, prefillers = await prefill_cluster(rig, "least-tokens", answer=None)
    places = [await place(pd, ids(size), prefillers, postings) for size in (9000, 5000, 100, 100)]
    assert places == [0, 1, 2, 2]
    prefilled(prefillers[0].requests[0])
    await postings[0]
    assert await place(pd, ids(100), prefillers, postings) == 0


@pytest.mark.parametrize("registered", [False, True], ids=["named", "registered"])
async def test_prefix_follows_a_prompt_until_its_prefiller_restarts(rig, postings, registered):
    pd, prefillers = await prefill_cluster(rig, "prefix", prefilled, registered)

    async def prefiller_of(text, **fields):
        number = await place(pd, {"prompt": text, **fields}, prefillers, postings)
        await postings[-1]
        return number

    home = await prefiller_of("a" * 9000)
    assert [await prefiller_of("a" * 9000 + more * 500) for more in "xyz"] == [home] * 3
    assert await prefiller_of("a" * 9000, cache_salt="other") != home
    for health, is_up in ((503, False), (200, True)):
        prefillers[home].health = health
        await pd.until_status(
            lambda s, up=is_up: ({m["state"] for m in s["members"]} == {"up"}) == up
        )
    assert await prefiller_of("a" * 9000) != home


async def test_prefix_follows_claude_code_whatever_its_billing_header(rig):
    pd, prefillers = await prefill_cluster(rig, "prefix", prefilled, False)
    for turn in range(4):
        texts = (f"x-anthropic-billing-header: cch={turn};", "a" * 9000)
        await pd.post({"system": [{"type": "text", "text": text} for text in texts]}, MESSAGES)
    assert max(len(prefiller.requests) for prefiller in prefillers) == 4


async def test_a_member_that_comes_back_still_has_its_open_requests(rig, postings):
    rank, prefiller = await rig.mock(), await rig.mock(prefilled)
    pd = await rig.pd("--prefill", prefiller.address)
    sidecar = await rig.join("decode", rank.address, pd)
    await pd.until_serving()
    await place(pd, ids(10_000, stream=True), [rank], postings)
    await sidecar.stop()
    await pd.until_serving(False)
    await rig.join("decode", rank.address, pd)
    assert decode_tokens(await pd.until_serving()) == 10_000
