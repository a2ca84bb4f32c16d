"""Lists and samples, where a decoder cannot prefill for itself."""

import asyncio

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster
from tests.support.mock_engine import Flood, decoded
from tests.support.replies import DONE, END, event, question, right_answer, right_text
from tests.support.rig import CHAT
from tests.support.waiting import settled

pytestmark = pytest.mark.usefixtures("skipping_clock")

TOKEN = event({"id": "x", "choices": [{"index": 0, "text": "t"}]})


@pytest.fixture
async def decoder(rig):
    return await rig.mock()


@pytest.fixture
async def pd(rig, decoder):
    engines = ("--prefill", (await rig.mock(decoded)).address, "--decode", decoder.address)
    pd = await rig.pd("--connector", "ascend-simple", *engines, "--max-attempts", 1)
    await pd.until_serving()
    return pd


async def test_each_part_has_its_own_id_prompt_and_seed(pd, decoder):
    decoder.answer = decoded
    answer = await pd.post({"prompt": [[1, 2], [3]], "n": "2", "seed": 7, "extra": 1})
    assert answer.texts == ["decoded"] * 4
    assert sorted((r.json for r in decoder.requests), key=str) == [
        {"prompt": prompt, "seed": seed, "extra": 1} for prompt in ([1, 2], [3]) for seed in (7, 8)
    ]
    assert len({request.headers["x-request-id"] for request in decoder.requests}) == 4


async def test_a_stream_has_one_id_one_usage_and_one_end(rig):
    cluster = await start_cluster(rig, "ascend-simple", decoders=2, way="link")
    cluster.decoders[0].routes.faults.add(Fault("delay", seconds=0.05, times=2))
    answer = await cluster.pd.post(question(CHAT, "a", stream=True) | {"n": 3}, CHAT)
    assert answer.texts == [right_answer(CHAT, "a")] * 3
    *events, totals, _ = answer.events
    assert {part["id"] for part in events} == {totals["id"]}
    roles = [
        choice["index"] for e in events for choice in e["choices"] if "role" in choice["delta"]
    ]
    assert roles == [part["choices"][0]["index"] for part in events[:3]] == [0, 1, 2]
    assert not any("usage" in part for part in events)
    assert (totals["choices"], totals["usage"]["completion_tokens"]) == ([], 18)


@pytest.mark.parametrize("flags", [(), ("--max-per-prefiller", 2, "--queue-size", 0)])
async def test_a_long_list_runs_a_few_at_a_time(rig, flags):
    cluster = await start_cluster(rig, "p2p-nccl", *flags)
    prompts = [f"prompt {number}" for number in range(80)]
    answer = await cluster.pd.post({"prompt": prompts, "max_tokens": 2})
    assert answer.texts == [right_text(prompt, 2) for prompt in prompts]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"use_beam_search": True}, "use_beam_search"),
        ({"best_of": 3, "n": 2}, "best_of"),
        ({"prompt_embeds": "AAAA"}, "prompt_embeds"),
        ({"n": 0}, "n"),
        ({"n": "many"}, "n"),
        ({"n": 10**6}, "n"),
    ],
)
async def test_what_cannot_be_split_is_refused(pd, decoder, fields, param):
    answer = await pd.post({"prompt": "a"} | fields)
    assert (answer.status, answer.json["error"]["param"], decoder.requests) == (400, param, [])


@pytest.mark.parametrize("reply", [(b'{"error": "no"}', 400), (b"<html>", 200)])
async def test_one_failed_part_fails_the_request(pd, decoder, reply):
    posting = pd.posting({"prompt": ["a", "b"]})
    first, second = await decoder.next_request(), await decoder.next_request()
    second.reply(*reply)
    assert (await posting).status == (400 if reply[1] == 400 else 502)
    await asyncio.wait_for(first.closed.wait(), 5)


@pytest.mark.parametrize("failure", ["refusal", "cut", "error event"])
async def test_a_stream_that_lacks_a_part_never_looks_complete(pd, decoder, failure):
    reader, writer = await pd.connect(b'{"prompt": ["a", "b"], "stream": true}')
    first, second = await decoder.next_request(), await decoder.next_request()
    first.start_stream()
    first.end_stream(TOKEN + END)
    await reader.readuntil(b'"text":"t"')
    if failure == "refusal":
        second.reply({}, 400)
    elif failure == "cut":
        second.cut()
    else:
        second.start_stream()
        second.end_stream(event({"error": {"message": "no"}}) + DONE)
    rest = await reader.readuntil(b"\r\n0\r\n\r\n")
    assert rest.count(b'data: {"error"') == 1
    assert DONE not in rest
    writer.close()


async def test_a_slow_client_pauses_every_part(pd, decoder):
    _, writer = await pd.connect(b'{"prompt": ["a", "b"], "stream": true}')
    floods = []
    for _ in range(2):
        request = await decoder.next_request()
        request.start_stream()
        floods.append(Flood(request, event({"choices": [{"text": "t" * 2**16}]}), 1000))
        assert await settled(lambda: floods[-1].written) < 1000
    writer.close()
    await asyncio.gather(*(flood.task for flood in floods), return_exceptions=True)
