"""SGLang's /generate: the hand-off, splitting, resume, tenants, and the choice of a family."""

import pytest

from engine_sim import language
from engine_sim.faults import Fault
from engine_sim.vocabulary import spell
from proxy_core.sglang.native_reader import NativeReader
from tests.support.cluster import start_cluster, stat
from tests.support.replies import without_comments, words
from tests.support.token_ids import GENERATE, PROMPT, ask_ids, ids_in, pieces, right_ids
from tests.system.fleet.parts import all_up, plain, split
from tests.system.tenants.parts import (
    CHAT_AND_BATCH,
    PREEMPT,
    key,
    log_lines,
    suspensions,
    tenants,
    until_tokens,
)

NATIVE = "/generate"
OTHER = language.tokenize(words(7))
AS_TEXT = {"input_ids": None, "text": words(40)}
DIFFER_BY_ENGINE = ("id", "cached_tokens", "dp_rank")


def ask(sampling=None, **fields):
    params = {"max_new_tokens": 8, "temperature": 0} | (sampling or {})
    return {"input_ids": PROMPT, "sampling_params": params, "return_logprob": True} | fields


def results(answer):
    """Return the events, or the replies, without what depends on which engine has made them."""
    found = pieces(answer)
    found = found[0] if isinstance(found[0], list) else found
    for one in found:
        one["meta_info"] = {k: v for k, v in one["meta_info"].items() if k not in DIFFER_BY_ENGINE}
    return sorted(found, key=lambda one: one.get("index", 0))


def last_ids(answer):
    return results(without_comments(answer) if answer.streamed else answer)[-1]["output_ids"]


async def start(rig, *flags, **options):
    return await start_cluster(
        rig, "sglang", "--eject-time", 0, "--retry-budget", 1, *flags, **options
    )


async def alone(rig, body, **config):
    """Return a plain engine's answer."""
    return await (await rig.sim("decode", family="sglang", **config)).client.post(body, NATIVE)


@pytest.mark.parametrize("way", ["plain", "http", "link"])
@pytest.mark.parametrize(
    "body",
    [
        ask(),
        ask(stream=True, top_logprobs_num=2),
        ask(**AS_TEXT),
        {"input_ids": PROMPT},
        ask(logprob_start_len=3, top_logprobs_num=2),
        ask(input_ids=[PROMPT]),
        ask(input_ids=[PROMPT], stream=True),
        ask({"n": 2}, input_ids=[PROMPT, OTHER], logprob_start_len=0),
        ask({"n": 2}, stream=True),
    ],
)
async def test_the_reply_is_a_plain_engines(rig, way, body):
    cluster = await start(rig, way=way, dp_size=2)
    answer, right = await cluster.pd.post(body, NATIVE), await alone(rig, body)
    assert answer.body[:1] == right.body[:1]
    assert results(answer) == results(right)
    assert await cluster.recovery() == {}


async def test_each_prompt_of_a_list_has_its_own_values(rig):
    cluster = await start(rig)
    limits = [{"max_new_tokens": 3}, {"max_new_tokens": 5}]
    body = {
        "input_ids": [PROMPT, OTHER],
        "sampling_params": limits,
        "return_logprob": [True, False],
    }
    first, second = results(await cluster.pd.post(body, NATIVE))
    assert (first["output_ids"], second["output_ids"]) == (right_ids(count=3), right_ids(OTHER, 5))
    assert ["output_token_logprobs" in one["meta_info"] for one in (first, second)] == [True, False]


async def test_each_rank_gets_its_turn_and_a_client_steers_nothing(rig):
    cluster = await start(rig, dp_size=2, header_overrides=True)
    steering = {"rid": "mine", "routed_dp_rank": 0, "bootstrap_room": [5], "bootstrap_host": "x"}
    headers = {"x-data-parallel-rank": "0", "x-override-rid": "mine"}
    answers = [await cluster.pd.post(ask(**steering), NATIVE, headers) for _ in range(4)]
    assert {one.json["meta_info"]["dp_rank"] for one in answers} == {0, 1}
    assert len({one.json["meta_info"]["id"] for one in answers} - {"mine"}) == 4


@pytest.mark.parametrize(
    "body",
    [
        ask(logprob_start_len=0, stream=True),
        ask(return_routed_experts=True),
        ask(return_hidden_states="last"),
        ask(text="both"),
        ask(input_ids=None, text=[]),
        ask(input_ids=None, input_embeds=[[0.5]]),
        ask(input_ids=[[PROMPT, OTHER]]),
        ask(input_ids=[PROMPT, OTHER], cache_salt=["one"]),
        ask(input_ids=[PROMPT, OTHER], lora_path=["a", "b"]),
        ask(input_ids=[PROMPT, OTHER], sampling_params=[{}, {"n": 2}]),
        ask(sampling_params=[{"n": 2}]),
        ask({"n": 0}),
        ask({"beam_width": 2}),
        ask(image_data=[{"url": "a", "content_hash": "b"}]),
        ask(session_params={"id": "a"}),
    ],
)
async def test_what_cannot_be_served_rightly_reaches_no_engine(rig, body):
    cluster = await start(rig)
    assert (await cluster.pd.post(body, NATIVE)).status == 400
    assert cluster.decoded("requests") == cluster.prefilled("requests") == 0


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize("fields", [{}, AS_TEXT, {"input_ids": [PROMPT, OTHER]}])
async def test_any_cut_gives_the_engines_own_events(rig, way, incremental, fields):
    config = {"incremental_streaming_output": incremental}
    cluster = await start(rig, way=way, **config)
    body = ask({"min_new_tokens": 6}, stream=True, top_logprobs_num=1, **fields)
    right = results(await alone(rig, body, **config))
    for events in range(1, 9):
        cluster.decoders[0].routes.faults.add(Fault("cut", after_events=events))
        answer = await cluster.pd.post(body, NATIVE)
        assert len({(one.get("index"), one["meta_info"]["id"]) for one in pieces(answer)}) <= 2
        assert results(answer) == right
    assert (await cluster.recovery())["resumes"] >= 6


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["abort", "error_event"])
async def test_an_abort_is_never_the_answer(rig, fault, stream):
    cluster = await start(rig)
    cluster.decoders[0].routes.faults.add(Fault(fault, after_tokens=3, times=2))
    answer = await cluster.pd.post(ask(stream=stream), NATIVE)
    assert b"abort" not in answer.body
    assert results(answer)[-1] == results(await alone(rig, ask()))[0]


@pytest.mark.parametrize("fault", ["cut", "abort"])
@pytest.mark.parametrize(
    "body",
    [
        ask({"presence_penalty": 0.5}),
        ask({"sampling_seed": 1, "temperature": 1}),
        ask({"regex": "a+"}),
        ask(image_data="a.png"),
    ],
)
async def test_what_cannot_be_resumed_exactly_ends_in_an_error(rig, body, fault):
    cluster = await start(rig)
    cluster.decoders[0].routes.faults.add(Fault(fault, after_tokens=3))
    answer = await cluster.pd.post(body | {"stream": True}, NATIVE)
    assert len([one for one in answer.events if "error" in one]) == 1
    assert b'"type":"abort"' not in answer.body.replace(b" ", b"")
    assert cluster.decoded("requests") == 1


@pytest.mark.parametrize("incremental", [False, True])
async def test_a_moved_stream_keeps_the_form_of_its_events(rig, fleet, incremental):
    prefiller = await rig.sim("prefill", connector="sglang")
    old, new = [
        await rig.sim("decode", connector="sglang", incremental_streaming_output=mode)
        for mode in (incremental, not incremental)
    ]
    pd = await fleet(split(prefiller, old, connector="sglang"))
    old.routes.faults.add(Fault("hang", after_tokens=3))
    stream = pd.posting(body := ask(stream=True), NATIVE)
    await until_tokens([old], 3)
    await pd.post({"type": "decode", "instances": new.address}, "/instances/add")
    await all_up(pd, 3)
    await pd.post({"instances": old.address, "move": True}, "/instances/drain")
    right = await alone(rig, body, incremental_streaming_output=incremental)
    assert results(without_comments(await stream)) == results(right)
    assert await suspensions(pd) == 1


async def test_a_stream_gives_way(rig, fleet):
    engine = await rig.sim("decode", family="sglang")
    pd = await fleet(plain(engine) | PREEMPT)
    engine.routes.faults.add(Fault("hang", after_tokens=3))
    batch = pd.posting(ask(stream=True), NATIVE, key("batch"))
    await until_tokens([engine], 3)
    assert last_ids(await pd.post(ask(), NATIVE, key("chat"))) == right_ids()
    assert last_ids(await batch) == right_ids()
    assert await suspensions(pd) == 1


async def test_usage_is_logged_exactly(rig, tmp_path):
    cluster = await start(rig, "--usage-log", log := tmp_path / "usage")
    for stream in (False, True):
        await cluster.pd.post(ask(stream=stream), NATIVE)
        await cluster.pd.post(ask({"n": 2}, input_ids=[PROMPT, OTHER], stream=stream), NATIVE)
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=3))
    await cluster.pd.post(ask(stream=True), NATIVE)
    lines = await log_lines(log, 5)
    counts = [(one["prompt_tokens"], one["completion_tokens"], one["estimated"]) for one in lines]
    assert counts == [(40, 8, []), (47, 32, [])] * 2 + [(40, 8, [])]


async def test_tenants_have_their_limits_and_private_caches(rig, fleet):
    engine = await rig.sim("decode", family="sglang")
    private = {"private-cache": True, "tokens-per-minute": 100}
    pd = await fleet(plain(engine) | tenants(a=private, b=private))
    answers = [await pd.post(ask(), NATIVE, key(name)) for name in "abaa"]
    assert [one.json["meta_info"]["cached_tokens"] > 0 for one in answers[:3]] == [0, 0, 1]
    assert answers[3].status == 429


async def test_both_legs_have_the_tenants_priority(rig, fleet):
    config = {"connector": "sglang", "enable_priority_scheduling": True}
    engines = [await rig.sim(role, **config) for role in ("prefill", "decode")]
    pd = await fleet(split(*engines, connector="sglang") | CHAT_AND_BATCH)
    for tenant, fields in (("chat", {}), ("batch", {}), ("batch", {"priority": -9})):
        await pd.post({"input_ids": PROMPT, **fields}, NATIVE, key(tenant))
    for engine in engines:
        high, low, claimed = (one.steering.priority for one in engine.routes.calls)
        assert high > low == claimed


@pytest.mark.parametrize("as_text", [False, True])
async def test_prefix_routing_sees_the_prompt(rig, as_text):
    cluster = await start(rig, "--prefill-policy", "prefix", prefillers=3)
    for text in map(words, (2000, 2100, 2200)):
        prompt = (
            {"input_ids": None, "text": text} if as_text else {"input_ids": language.tokenize(text)}
        )
        await cluster.pd.post(ask(**prompt), NATIVE)
    assert sorted(stat(cluster.prefillers, "requests")) == [0, 0, 3]


async def test_ordinary_tokens_take_the_lane(rig, monkeypatch):
    parsed, read = [], NativeReader.event
    monkeypatch.setattr(
        NativeReader, "event", lambda self, raw: parsed.append(raw) or read(self, raw)
    )
    cluster = await start(rig, incremental_streaming_output=True)
    answer = await cluster.pd.post(ask({"max_new_tokens": 300}, stream=True), NATIVE)
    assert len(results(answer)) == 300
    assert len(parsed) < 150


async def test_a_cut_inside_a_character_is_an_error(rig, monkeypatch):
    monkeypatch.setattr(language, "next_token", lambda _: spell("晴")[0])
    cluster = await start(rig)
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=3))
    answer = await cluster.pd.post(ask(stream=True), NATIVE)
    assert "whose text it has not had" in answer.events[-1]["error"]["message"]


async def test_an_adapter_is_the_requests_model(rig, fleet):
    engine = await rig.sim("decode", family="sglang", adapters=("policy",))
    pd = await fleet(plain(engine) | tenants(a={}, b={"models": ["simulated"]}))
    for fields in ({"lora_path": "policy"}, {"model": "policy"}, {"lora_path": None}):
        assert (await pd.post(ask(**fields), NATIVE, key("a"))).status == 200
    assert [one.steering.lora_path for one in engine.routes.calls] == ["policy", "policy", None]
    hidden = ask(model="simulated", input_ids=[PROMPT], lora_path=["policy"])
    assert (await pd.post(hidden, NATIVE, key("b"))).status == 404
    assert (await pd.post(ask(lora_path="other"), NATIVE, key("a"))).status == 404


@pytest.mark.parametrize(
    ("family", "path", "body"), [("vllm", NATIVE, ask()), ("sglang", GENERATE, ask_ids())]
)
async def test_a_family_refuses_the_others_route(rig, fleet, family, path, body):
    engine = await rig.sim("decode", family=family, scale_out=True)
    answer = await (await fleet(plain(engine))).post(body, path)
    assert (answer.status, f"has no {path}" in answer.json["error"]["message"]) == (404, True)
    assert engine.routes.snapshot()["requests"] == 0


@pytest.mark.parametrize("weight", [{}, {"weight": 1}])
@pytest.mark.parametrize("families", [("vllm", "sglang"), ("sglang", "vllm")])
async def test_each_route_goes_to_the_family_that_has_it(rig, fleet, families, weight):
    engines = {name: await rig.sim("decode", family=name, scale_out=True) for name in families}
    pd = await fleet({"deployments": {k: plain(one, **weight) for k, one in engines.items()}})
    for named in ({}, {"model": "simulated"}) * 3:
        assert last_ids(await pd.post(ask(**named), NATIVE)) == right_ids()
        assert ids_in(await pd.post(ask_ids(), GENERATE)) == [right_ids()]
