"""/inference/v1/generate through the hand-off."""

import json

import pytest

from engine_sim import language
from engine_sim.faults import Fault
from proxy_core.vllm.id_reader import IdReader
from tests.support.cluster import KV_CONNECTORS, start_cluster, stat
from tests.support.replies import DONE, event, question, words
from tests.support.rig import COMPLETIONS
from tests.support.token_ids import (
    GENERATE,
    PROMPT,
    ask_ids,
    choices_in,
    ids_in,
    pieces,
    right_ids,
    token_counts,
)
from tests.system.fleet.parts import plain, split

STEERING = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": 1}
WHOLE = {"choices": [{"index": 0, "token_ids": [5], "finish_reason": "length"}]}
VLLM_CONNECTORS = [name for name in KV_CONNECTORS if name != "sglang"]


@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize("setup", [*VLLM_CONNECTORS, "offloading --decoder-first"])
async def test_kv_moves_with_every_connector(rig, setup, way):
    cluster = await start_cluster(rig, *setup.split(), way=way, scale_out=True)
    for stream in (False, True):
        ids = language.tokenize(words(40, f"{stream}"))
        answer = await cluster.pd.post(ask_ids(ids, stream, min_tokens=3), GENERATE)
        assert ids_in(answer) == [right_ids(ids)]
        assert token_counts(answer) == [40, 8, 48]
        assert answer.cached_tokens == 0
        assert b"remote_" not in answer.body
        assert b'prompt_token_ids":[' not in answer.body
    assert cluster.prefilled("tokens") == 2
    assert cluster.decoded("prompt_tokens_pulled") == 80
    assert cluster.decoded("prompt_tokens_computed") == cluster.prefilled("kv_held") == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("connector", ["nixl", "ascend-simple", "p2p-nccl", "lmcache", "none"])
async def test_samples_are_split_only_where_they_must_be(rig, tmp_path, connector, stream):
    log, prefillers = tmp_path / "requests", int(connector != "none")
    cluster = await start_cluster(
        rig, connector, prefillers=prefillers, scale_out=True, request_log=str(log)
    )
    answer = await cluster.pd.post(ask_ids(stream=stream, n=3, seed=10), GENERATE)
    assert ids_in(answer) == [right_ids()] * 3
    assert token_counts(answer) == [40, 24, 64]
    assert len({piece["request_id"] for piece in pieces(answer)}) == 1
    entries = map(json.loads, log.read_text().splitlines())
    seeds = [one["seed"] for one in entries if one["role"] == "decode" and one["seed"]]
    assert sorted(seeds) == ([10, 11, 12] if connector in ("ascend-simple", "p2p-nccl") else [10])


async def test_a_split_stream_repeats_no_id_that_comes_with_a_role(rig, fleet):
    choice = WHOLE["choices"][0] | {"delta": {"role": "assistant"}, "logprobs": None}

    def stream_it(request):
        if request.json.get("stream"):
            request.start_stream()
            request.end_stream(event({"choices": [choice]}) + DONE)
        else:
            request.reply(WHOLE)

    engines = {
        role: [f"{(await rig.mock(stream_it)).address},kv=127.0.0.1:1"]
        for role in ("prefill", "decode")
    }
    pd = await fleet(engines | {"connector": "p2p-nccl"})
    body = ask_ids(stream=True, n=2) | {"output_mode": "derender"}
    assert ids_in(await pd.post(body, GENERATE)) == [[5], [5]]


async def test_the_legs_differ_from_the_request_only_as_they_must(rig, fleet):
    ours = {"remote_host": "the prefiller"}
    prefiller = await rig.mock(lambda request: request.reply(WHOLE | {"kv_transfer_params": ours}))
    decoder = await rig.mock(lambda request: request.reply(WHOLE | {"kv_transfer_params": ours}))
    pd = await fleet(split(prefiller, decoder))
    steering = {"kv_transfer_params": STEERING, "ec_transfer_params": STEERING}
    body = ask_ids(min_tokens=4, extra_args=steering | {"mine": 1}) | steering
    answer = await pd.post(body | {"request_id": "chosen"}, GENERATE, {"x-request-id": "chosen"})
    assert answer.json == WHOLE | {"kv_transfer_params": None}

    [prefill], [decode] = prefiller.requests, decoder.requests
    params = body["sampling_params"] | {"extra_args": {"mine": 1}}
    assert prefill.json["sampling_params"] == params | {"max_tokens": 1, "min_tokens": 1}
    assert decode.json["sampling_params"] == params
    assert prefill.json["kv_transfer_params"]["remote_host"] is None
    assert decode.json["kv_transfer_params"] == ours
    for leg in (prefill, decode):
        assert "ec_transfer_params" not in leg.json
        # vLLM takes the header's id in place of the body's.
        assert "chosen" not in leg.headers["x-request-id"]


async def test_nested_parameters_do_not_reach_an_engine_that_prefills_for_itself(rig, fleet):
    engine = await rig.mock(lambda request: request.reply(WHOLE))
    pd = await fleet(plain(engine))
    body = json.dumps(ask_ids(extra_args={"kv_transfer_params": STEERING}))
    escaped = body.replace("kv_transfer", r"\u006bv_transfer").replace("extra", r"\u0065xtra")
    assert (await pd.post(escaped.encode(), GENERATE)).status == 200
    assert engine.requests[0].json["sampling_params"]["extra_args"] == {}


async def test_the_decoder_computes_a_prompt_whose_logprobs_are_wanted(rig):
    cluster = await start_cluster(rig, "nixl", scale_out=True)
    answer = await cluster.pd.post(ask_ids(prompt_logprobs=0), GENERATE)
    assert len(answer.json["prompt_logprobs"]) == len(PROMPT)
    assert await cluster.local_prefills() == {"prompt_logprobs": 1}


@pytest.mark.parametrize(
    ("params", "param"),
    [
        (None, "sampling_params"),
        ([], "sampling_params"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ],
)
async def test_bad_limits_cost_no_prefill(rig, params, param):
    cluster = await start_cluster(rig, "nixl", scale_out=True)
    answer = await cluster.pd.post({"token_ids": PROMPT, "sampling_params": params}, GENERATE)
    assert (answer.status, answer.json["error"]["param"]) == (400, param)
    assert cluster.prefilled("requests") == 0


@pytest.mark.parametrize(("connector", "way"), [("nixl", "plain"), ("none", "link")])
@pytest.mark.parametrize(("version", "status"), [("0.32", 403), ("0.26", 404)])
async def test_an_engine_without_the_route_is_not_blamed(rig, connector, way, version, status):
    prefillers = 2 * (connector != "none")
    cluster = await start_cluster(
        rig, connector, way=way, prefillers=prefillers, decoders=2, node_count=2, version=version
    )
    for number in range(24):
        answer = await cluster.pd.post(ask_ids(stream=bool(number % 2)), GENERATE)
        assert answer.status == status
        assert "--enable-scale-out" in answer.error
    assert {member["state"] for member in (await cluster.pd.status())["members"]} == {"up"}
    assert await cluster.recovery() == {}
    assert (await cluster.pd.post(question(COMPLETIONS, "a"))).status == 200


async def test_prefix_routing_sees_the_ids(rig):
    flags = ("--prefill-policy", "prefix")
    cluster = await start_cluster(rig, "nixl", *flags, prefillers=3, scale_out=True)
    for length in (2000, 2100, 2200):
        answer = await cluster.pd.post(ask_ids(language.tokenize(words(length))), GENERATE)
        assert (answer.cached_tokens > 1900) == (length > 2000)
    assert sorted(stat(cluster.prefillers, "requests")) == [0, 0, 3]


@pytest.mark.parametrize("is_cut", [False, True])
async def test_ordinary_tokens_take_the_lane(rig, monkeypatch, is_cut):
    parsed, read = [], IdReader.event
    monkeypatch.setattr(IdReader, "event", lambda self, raw: parsed.append(raw) or read(self, raw))
    cluster = await start_cluster(rig, "nixl", scale_out=True)
    if is_cut:
        cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=5))
    answer = await cluster.pd.post(ask_ids(stream=True, max_tokens=300, logprobs=0), GENERATE)
    [choice] = choices_in(answer)
    assert choice["token_ids"] == right_ids(count=300)
    assert len(parsed) < 100
