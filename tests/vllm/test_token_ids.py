"""/inference/v1/generate through NIXL, against the engine's own replies."""

import asyncio
import uuid

import pytest

from lockstep_cli.local_cluster import LocalCluster
from tests.support.rig import CHAT, Client
from tests.support.token_ids import GENERATE, ask_ids, choices_in, ids_in, pieces, token_counts
from tests.vllm.engines import STRIDE, metric, story
from tests.vllm.gate import Gate, stopped_after
from tests.vllm.test_agent_apis import front_door

pytestmark = pytest.mark.asyncio(loop_scope="session")

TOKENS = 16


async def request_for(engine, stream, **sampling):
    ids = (await engine.post({"prompt": story("cook")}, "/tokenize")).json["tokens"]
    return ask_ids(ids, stream, "smol", max_tokens=TOKENS, ignore_eos=True, **sampling)


def salted(body):
    return body | {"cache_salt": uuid.uuid4().hex}


async def pulled(decoder):
    return await metric([decoder], "prompt_tokens_by_source_total", '"external_kv_transfer"')


def assert_same(answer, right):
    """Logprobs differ in their last digits with the batch in which they were computed."""
    for ours, theirs in zip(choices_in(answer), choices_in(right), strict=True):
        assert ours | {"logprobs": None} == theirs | {"logprobs": None}
        got, wanted = ([one["logprob"] for one in it["logprobs"]] for it in (ours, theirs))
        assert got == pytest.approx(wanted, abs=1e-3)
    assert token_counts(answer) == token_counts(right)
    assert len({piece["request_id"] for piece in pieces(answer)}) == 1


@pytest.mark.parametrize("mode", ["tokens", "text"])
@pytest.mark.parametrize("stream", [False, True])
async def test_it_is_the_engines_own_reply_from_the_prefillers_kv(engines, stream, mode):
    async with front_door(engines) as (pd, decoder, _):
        body = await request_for(decoder, stream, logprobs=2) | {"output_mode": mode}
        right = await decoder.post(salted(body), GENERATE)
        before = await pulled(decoder)
        answer = await pd.post(salted(body) | {"request_id": "chosen"}, GENERATE)
        assert_same(answer, right)
        assert await pulled(decoder) - before >= len(body["token_ids"]) - 1
        assert answer.cached_tokens == 0
        for hidden in (b"remote_", b"chosen", b'prompt_token_ids":['):
            assert hidden not in answer.body


async def test_a_cut_stream_goes_on_with_the_same_ids_and_logprobs(engines):
    async with front_door(engines) as (pd, decoder, gate):
        body = await request_for(decoder, True, logprobs=2, min_tokens=12, repetition_penalty=1.2)
        right = await decoder.post(body, GENERATE)
        cuts = sorted({*range(1, TOKENS, STRIDE), TOKENS - 1, TOKENS})
        for answer in await asyncio.gather(
            *(pd.post(body, GENERATE, stopped_after(cut)) for cut in cuts)
        ):
            assert_same(answer, right)
        assert gate.stopped == len(cuts)
        assert (await pd.status())["recovery"]["resumes"] >= len(cuts) - 2


async def test_so_it_does_through_a_dp_proxy(engines):
    async with LocalCluster() as cluster, Gate(cluster.http, engines.decoder) as gate:
        gate.may_cut.set()
        pd = cluster.pd_proxy("--prefill", engines.prefiller.address, "--eject-time", 0)
        cluster.dp_proxy(pd, "--rank", gate.address)
        await cluster.wait_until(pd)
        door, decoder = (Client(cluster.http, one.port) for one in (pd, engines.decoder))
        await door.until_decoders_use("link")
        body = await request_for(decoder, True, logprobs=0)
        right = await decoder.post(body, GENERATE)
        assert_same(await door.post(body, GENERATE, stopped_after(6)), right)
        assert (await door.status())["recovery"]["resumes"] == 1


async def test_what_an_engine_has_rendered_can_be_resumed(engines):
    async with front_door(engines) as (pd, decoder, gate):
        turns = [{"role": "user", "content": "Tell me about Lima."}]
        chat = {"model": "smol", "messages": turns, "max_tokens": TOKENS, "temperature": 0}
        body = (await decoder.post(chat | {"stream": True}, f"{CHAT}/render")).json
        right = await decoder.post(body, GENERATE)
        assert ids_in(await pd.post(body, GENERATE, stopped_after(5))) == ids_in(right)
        assert gate.stopped == 1


async def test_samples_and_the_prompts_logprobs(engines):
    async with front_door(engines) as (pd, decoder, _):
        samples = await request_for(decoder, False, n=2, temperature=1, seed=3)
        assert ids_in(await pd.post(samples, GENERATE)) == ids_in(
            await decoder.post(samples, GENERATE)
        )
        body = await request_for(decoder, False, prompt_logprobs=0)
        _, *logprobs = (await pd.post(body, GENERATE)).json["prompt_logprobs"]
        assert [int(next(iter(one))) for one in logprobs] == body["token_ids"][1:]
