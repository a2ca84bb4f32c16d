"""The ways in which the engines of one fleet differ: weights, connectors, tasks and adapters."""

import base64
import struct

import pytest

from engine_sim.faults import Fault
from tests.support.replies import question, right_answer
from tests.support.rig import CHAT, COMPLETIONS, RESPONSES, ROUTES
from tests.support.waiting import until
from tests.system.simulator.test_untidy import gauge, prefilled, stat

pytestmark = pytest.mark.usefixtures("skipping_clock")

EMBEDDINGS = "/v1/embeddings"


async def cards(engine):
    return (await engine.client.get("/v1/models")).json["data"]


async def test_a_nixl_decoder_fails_on_kv_from_another_root_and_leaves_it_behind(rig):
    prefiller = await rig.sim("prefill", root="/v1", kv_lease=0.3)
    other = await rig.sim("decode", root="/v2")
    assert [(card["id"], card["root"]) for card in await cards(other)] == [("simulated", "/v2")]
    assert (await other.client.post(await prefilled(prefiller))).status == 500
    stream = await other.client.post(await prefilled(prefiller) | {"stream": True})
    assert (stream.status, stream.events[0]["error"]["code"]) == (200, 500)
    await until(lambda: stat(prefiller, "kv_expired") == 2)


async def test_a_nixl_decoder_reads_kv_from_its_own_root_whatever_the_version(rig):
    prefiller = await rig.sim("prefill", root="/v1", version="0.32")
    decoder = await rig.sim("decode", root="/v1", version="0.35")
    assert (await decoder.client.post(await prefilled(prefiller))).status == 200
    assert stat(decoder, "prompt_tokens_pulled") > 0


async def test_an_engine_without_a_connector_computes_every_prompt(rig):
    plain = await rig.sim("decode", connector="none")
    assert (await prefilled(plain, "b"))["kv_transfer_params"] is None
    reply = await plain.client.post(await prefilled(await rig.sim("prefill")))
    metric = "prompt_tokens_by_source_total"
    assert await gauge(plain, metric, '"local_compute"') == 2 * reply.usage["prompt_tokens"]
    assert await gauge(plain, metric, '"external_kv_transfer"') == 0


async def test_nixl_engines_ignore_the_parameters_of_offloading(rig):
    engine = await rig.sim("decode")
    source = {"kv_request_id": "x", "remote_host": "127.0.0.1", "remote_port": engine.port}
    for role in ("remote_decoder", "remote_prefiller"):
        body = question(COMPLETIONS, "a") | {"kv_transfer_params": {role: source}}
        reply = await engine.client.post(body)
        assert reply.texts == [right_answer(COMPLETIONS, "a")]
        assert reply.json["kv_transfer_params"] is None
    assert stat(engine, "prompt_tokens_pulled") == stat(engine, "kv_held") == 0


async def test_a_pooling_model_embeds(rig):
    client = (await rig.sim("decode", pooling=True)).client
    data = (await client.post({"input": ["a", "b", "a"]}, EMBEDDINGS)).json["data"]
    first, second, third = (one["embedding"] for one in data)
    assert first == third != second
    assert (await client.post({"input": "a"}, "/pooling")).json["data"][0]["data"] == first
    packed = await client.post({"input": "a", "encoding_format": "base64"}, EMBEDDINGS)
    assert base64.b64decode(packed.json["data"][0]["embedding"]) == struct.pack("8f", *first)
    assert (await client.post({"input": "a", "model": "other"}, EMBEDDINGS)).status == 404
    assert (await client.post({"prompt": "a"}, EMBEDDINGS)).status == 400


async def test_a_pooling_model_scores_and_reranks(rig):
    client = (await rig.sim("decode", pooling=True)).client
    for path in ("/score", "/v1/score"):
        data = (await client.post({"text_1": "a", "text_2": ["b", "a"]}, path)).json["data"]
        assert data[0]["score"] < data[1]["score"] == pytest.approx(1)
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        reply = await client.post({"query": "a", "documents": ["b", "a"], "top_n": 1}, path)
        [best] = reply.json["results"]
        assert (best["index"], best["document"]["text"]) == (1, "a")


async def test_an_engine_either_pools_or_generates(rig):
    pooling = await rig.sim("decode", pooling=True)
    for path in ROUTES:
        assert (await pooling.client.post(question(path, "a"), path)).status == 404
    assert (await (await rig.sim("decode")).client.post({"input": "a"}, EMBEDDINGS)).status == 404


async def test_faults_apply_to_pooling(rig):
    engine = await rig.sim("decode", pooling=True)
    engine.routes.faults.add(Fault("refuse", status=503))
    for status in (503, 200):
        assert (await engine.client.post({"input": "a"}, EMBEDDINGS)).status == status
    assert stat(engine, "requests") == 2


async def test_an_adapter_is_listed_once_it_has_been_used(rig):
    engine = await rig.sim("decode", adapters=("sql", "law"))
    assert len(await cards(engine)) == 1
    assert (await engine.client.post(question(CHAT, "a") | {"model": "x"}, CHAT)).status == 404
    reply = await engine.client.post(question(CHAT, "a") | {"model": "sql"}, CHAT)
    assert reply.json["model"] == "sql"
    listed = [(card["id"], card["parent"]) for card in await cards(engine)]
    assert listed == [("simulated", None), ("sql", "simulated")]


async def test_profiles_are_counted(rig):
    engine = await rig.sim("decode")
    for path in ("/start_profile", "/stop_profile", "/start_profile"):
        assert (await engine.client.ask("POST", path)).status == 200
    assert (stat(engine, "profiles_started"), stat(engine, "profiles_stopped")) == (2, 1)


@pytest.mark.parametrize(
    ("version", "path", "rank"),
    [
        ("0.18", RESPONSES, 0),
        ("0.32", RESPONSES, 0),
        ("0.32", CHAT, 1),
        ("0.35", RESPONSES, 1),
        ("", RESPONSES, 1),
    ],
)
async def test_old_versions_ignore_the_rank_header_on_responses(rig, version, path, rank):
    client = (await rig.sim("decode", dp_size=2, version=version)).client
    await client.post(question(path, "a"), path, {"X-data-parallel-rank": "1"})
    assert (await client.get("/sim/stats")).json["requests_by_rank"][rank] == 1
