import pytest

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster
from tests.support.replies import question, right_answer, words
from tests.support.rig import CHAT, COMPLETIONS, ROUTES
from tests.support.waiting import until

LIMIT = ("--max-local-prefill", 100)


async def is_local(cluster, body, path=COMPLETIONS):
    before = cluster.prefilled("requests")
    assert (await cluster.pd.post(body, path)).status == 200
    return cluster.prefilled("requests") == before


def ids(count, first=1000):
    return {"prompt": list(range(first, first + count)), "max_tokens": 1}


@pytest.mark.parametrize("connector", ["nixl", "ascend-layerwise", "mooncake", "lmcache"])
async def test_short_prompts_skip_the_prefiller(rig, connector):
    cluster = await start_cluster(rig, connector, *LIMIT)
    for path in ROUTES:
        assert (await cluster.pd.post(question(path, "a"), path)).texts == [right_answer(path, "a")]
        assert not await is_local(cluster, question(path, words(300, path)), path)
    assert await cluster.local_prefills() == {"short_prompt": 4}
    assert cluster.prefilled("requests") == 4


async def test_token_ids_are_counted_exactly(rig):
    cluster = await start_cluster(rig, "nixl", *LIMIT)
    assert await is_local(cluster, ids(100, first=10**6))
    assert not await is_local(cluster, ids(101, first=1))
    assert await is_local(cluster, {"prompt": [ids(100, first=2 * 10**6)["prompt"]]})


@pytest.mark.parametrize("stream", [False, True])
async def test_estimates_follow_what_engines_count(rig, stream):
    cluster = await start_cluster(rig, "nixl", *LIMIT)

    async def local(path, text):
        return await is_local(cluster, question(path, text, stream=stream), path)

    # Tokens of 40 bytes are taken for many at first, and tokens of 2 bytes for few.
    sparse = [await local(COMPLETIONS, words(50, letter * 37)) for letter in "abcd"]
    dense = [await local(CHAT, f"{letter} " * 150) for letter in "abcdef"]
    assert (sparse[0], sparse[-1], dense[0], dense[-1]) == (False, True, True, False)


async def test_only_what_the_decoder_has_not_seen_counts(rig):
    cluster = await start_cluster(rig, "nixl", *LIMIT)
    assert not await is_local(cluster, ids(500))
    assert await is_local(cluster, ids(580))
    assert not await is_local(cluster, ids(700))
    assert not await is_local(cluster, ids(700) | {"cache_salt": "another tenant"})
    turns = [{"role": "user", "content": words(500)}, {"role": "user", "content": "and?"}]
    assert not await is_local(cluster, {"messages": turns[:1]}, CHAT)
    assert await is_local(cluster, {"messages": turns}, CHAT)
    assert not await is_local(cluster, {"messages": turns, "tools": [{"name": "t"}]}, CHAT)


async def test_a_refused_prompt_and_a_restarted_decoder_have_nothing_cached(rig):
    cluster = await start_cluster(rig, "nixl", *LIMIT)
    faults = cluster.decoders[0].routes.faults
    faults.add(Fault("refuse", status=400))
    assert (await cluster.pd.post(ids(500))).status == 400
    assert [await is_local(cluster, ids(500)) for _ in range(2)] == [False, True]
    faults.add(Fault("unhealthy"))
    await cluster.pd.until_serving(False)
    faults.clear()
    await cluster.pd.until_serving()
    assert not await is_local(cluster, ids(500))


@pytest.mark.parametrize("way", ["plain", "http", "link"])
async def test_each_rank_has_its_own_cache(rig, way):
    cluster = await start_cluster(rig, "nixl", *LIMIT, way=way, decoders=2, dp_size=2)
    outcomes = []
    for _ in range(8):
        outcomes.append(await is_local(cluster, ids(500)))
        # Other traffic moves the DP proxy's own rotation.
        for node in cluster.nodes:
            await node.post({"prompt": "a"})
    assert outcomes == [False] * 4 + [True] * 4
    assert cluster.decoded("prompt_tokens_computed") < 100


async def test_media_is_never_taken_for_short(rig):
    cluster = await start_cluster(rig, "nixl", *LIMIT)
    picture = {"type": "image_url", "image_url": {"url": "u"}}
    for part, local in ((picture, False), ({"type": "text", "text": '"image_url": {'}, True)):
        body = {"messages": [{"role": "user", "content": [part]}]}
        assert await is_local(cluster, body, CHAT) == local


@pytest.mark.parametrize("flags", [(), ("--max-per-prefiller", 1)])
async def test_a_backlog_sends_any_prompt_to_a_decoder(rig, flags):
    cluster = await start_cluster(rig, "nixl", *LIMIT, "--max-prefill-backlog", 1, *flags)
    cluster.prefillers[0].routes.faults.add(Fault("hang", times=3))
    postings = [cluster.pd.posting(ids(500)) for _ in range(3)]
    await cluster.pd.until_status(lambda status: status["in_flight"] == 3)
    assert (await cluster.pd.post(ids(500))).status == 200
    assert await cluster.local_prefills() == {"backlog": 1}
    for posting in postings:
        posting.cancel()
    await until(lambda: not cluster.prefilled("open"))
