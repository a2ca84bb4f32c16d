"""`--decode-policy auto` with simulated engines that charge for misses and transfers."""

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import KV_CONNECTORS, start_cluster, stat
from tests.support.replies import question, right_answer, right_text, words
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("skipping_clock")

AUTO = ("--decode-policy", "auto", "--prefill-policy", "prefix")
COSTS = {"compute_time": 2e-5, "transfer_time": 2e-5, "cache_tokens": 100_000}
MARK = {"cache_control": {"type": "ephemeral"}}


async def ask(pd, text, path=COMPLETIONS, stream=True):
    answer = await pd.post(question(path, text, stream=stream), path)
    assert answer.texts == [right_answer(path, text)]


@pytest.mark.parametrize("way", ["plain", "link", "http"])
@pytest.mark.parametrize("stream", [True, False])
async def test_a_conversation_keeps_its_rank_and_its_kv_moves_at_most_once(rig, way, stream):
    cluster = await start_cluster(rig, "nixl", *AUTO, way=way, decoders=4, **COSTS)
    # The policy learns from the clock. A hand-off must therefore be slower than a local prefill by
    # more than a busy machine can add to one, or the policy is right to go on handing off.
    cluster.prefillers[0].routes.faults.add(Fault("delay", seconds=1, times=-1))
    for turn in range(4):
        for name in "ab":
            await ask(cluster.pd, words(5000 + 20 * turn, name), CHAT, stream)
    assert sorted(stat(cluster.decoders, "requests")) == [0, 0, 4, 4]
    work = cluster.decoded("prompt_tokens_moved") + cluster.decoded("prompt_tokens_computed")
    assert work < 10_400
    assert (await cluster.local_prefills())["cheaper"] == 8 - cluster.prefilled("requests") >= 2


async def test_claude_code_is_known_whatever_its_stamps_and_marks(rig):
    cluster = await start_cluster(rig, "nixl", *AUTO, prefillers=2, decoders=3, **COSTS)
    texts = [words(5000), *map(str, range(4))]
    for turn in range(1, len(texts) + 1):
        *earlier, last = texts[:turn]
        contents = [*earlier, [{"type": "text", "text": last, **MARK}]]
        body = {
            "model": "simulated",
            "system": [{"type": "text", "text": f"x-anthropic-billing-header: cch={9**turn};"}],
            "messages": [{"role": "user", "content": content} for content in contents],
            "max_tokens": 3,
            "stream": True,
        }
        assert (await cluster.pd.post(body, MESSAGES)).status == 200
    assert sorted(stat(cluster.decoders, "requests")) == [0, 0, 5]
    assert cluster.prefilled("prompt_tokens_computed") < 5100


@pytest.mark.parametrize("connector", KV_CONNECTORS)
async def test_it_prefills_locally_only_where_the_connector_allows(rig, connector):
    cluster = await start_cluster(rig, connector, *AUTO, **COSTS)
    for turn in range(4):
        await ask(cluster.pd, words(3000 + turn))
    never = connector in ("ascend-simple", "p2p-nccl")
    assert (cluster.prefilled("requests") == 4) == never


async def test_a_prompt_with_an_image_goes_to_a_prefiller(rig):
    cluster = await start_cluster(rig, "nixl", *AUTO)
    content = [{"type": "image_url", "image_url": {"url": "http://example.invalid/a.png"}}]
    assert (await cluster.pd.post({"messages": [{"content": content}]}, CHAT)).status == 200
    assert cluster.prefilled("requests") == 1


async def test_it_serves_engines_that_are_not_disaggregated(rig):
    engines = [await rig.sim("decode", **COSTS) for _ in range(3)]
    flags = (f"--decode={engine.spec}" for engine in engines)
    pd = await rig.pd("--connector", "none", "--decode-policy", "auto", *flags)
    await pd.until_members({engine.address: "up" for engine in engines})
    for turn in range(3):
        answer = await pd.post({"prompt": (text := words(3000 + turn)), "max_tokens": 3})
        assert answer.texts == [right_text(text, 3)]
    assert sorted(stat(engines, "requests")) == [0, 0, 3]


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_it_does_not_count_on_more_cache_than_an_engine_has(rig, way):
    cluster = await start_cluster(rig, "nixl", *AUTO, way=way, **COSTS | {"cache_tokens": 6000})

    async def has_read_the_decoder():
        return b'role="decode"} 0.0' in b"".join(
            line
            for line in (await cluster.pd.get("/metrics")).body.splitlines()
            if line.startswith(b"lockstep_kv_usage_ratio")
        )

    await until(has_read_the_decoder)
    for name in "ababab":
        await ask(cluster.pd, words(5000, name), stream=False)
    assert cluster.decoded("prompt_tokens_computed") == 0


@pytest.mark.parametrize("stream", [True, False])
async def test_new_prompts_stay_with_prefillers_that_are_slower_than_we_guessed(rig, stream):
    cluster = await start_cluster(rig, "nixl", *AUTO, compute_time=2e-4)
    for name in "abcd":
        await ask(cluster.pd, words(1500, name), stream=stream)
    assert cluster.prefilled("requests") == 4
