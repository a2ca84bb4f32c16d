"""One log line explains each way in which a request can end."""

import asyncio

import pytest
import yaml

from engine_sim.faults import Fault
from proxy_core.observe.timeline import PHASES
from tests.support.clock import advance
from tests.support.cluster import start_cluster
from tests.support.mock_engine import decoded
from tests.support.replies import question
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.support.waiting import until
from tests.system.diagnosis.lines import line_of, lines_of
from tests.system.tenants.parts import PREEMPT, send, tenants, until_queued, until_tokens

SECRET = "my private words"
STREAM = {"prompt": SECRET, "max_tokens": 8, "stream": True}


@pytest.fixture(autouse=True)
def nothing_private_is_logged(caplog):
    yield
    logged = [(r.getMessage(), getattr(r, "fields", None)) for r in caplog.get_records("call")]
    assert "private" not in str(logged)


def inject(engines, kind, **details):
    for engine in engines:
        engine.routes.faults.add(Fault(kind, **details))


async def plain(rig, config):
    engine = await rig.sim("decode", connector="none")
    config = {"connector": "none", "decode": [engine.address]} | config
    (path := rig.state_dir.with_name("lockstep.yaml")).write_text(yaml.safe_dump(config))
    pd = await rig.pd("--config", path)
    await pd.until_serving()
    return pd, engine


async def test_default_flags_give_the_counts_and_say_which_are_estimates(rig, caplog):
    cluster = await start_cluster(rig, "nixl")
    via = [f"prefill {cluster.prefillers[0].address}", f"decode {cluster.decoders[0].address}"]
    for path in (COMPLETIONS, CHAT, MESSAGES, RESPONSES):
        whole = await cluster.pd.post(question(path, SECRET, 5, False), path)
        tokens = whole.usage.get("prompt_tokens") or whole.usage["input_tokens"]
        stream = await cluster.pd.post(question(path, SECRET, 5, True), path)
        for answer in (whole, stream):
            line = await line_of(caplog, answer)
            line.has(status=200, tenant="default", key=None, deployment="default", via=via)
            line.has(model="simulated", prompt_tokens=tokens, completion_tokens=5, estimated=[])
            assert ("first_token_ms" in line) == (answer is stream)
    line = await line_of(caplog, await cluster.pd.post(STREAM))
    line.has(prompt_tokens=3, estimated=["completion_tokens"])
    assert abs(line["completion_tokens"] - 8) <= 1


@pytest.mark.usefixtures("skipping_clock")
async def test_each_phase_has_its_own_time(rig, caplog):
    cluster = await start_cluster(rig, "nixl", "--max-per-rank", 1)
    pd = cluster.pd
    await pd.post(path="/pause?hold_only=true")
    first = pd.posting(STREAM)
    await pd.until_status(lambda status: status["waiting"].get("pause"))
    second = pd.posting(STREAM)
    await pd.until_status(lambda status: status["waiting"].get("pause") == 2)
    inject(cluster.prefillers, "delay", seconds=0.5)
    inject(cluster.decoders, "delay", seconds=1)
    inject(cluster.decoders, "delay", seconds=2, after_tokens=3)
    await advance(3)
    await pd.post(path="/resume")
    lines = [await line_of(caplog, await answer) for answer in (first, second)]
    seconds = [[round(line[f"{phase}_ms"] / 500) / 2 for phase in PHASES] for line in lines]
    assert seconds == [[3, 0, 0.5, 1, 0], [3, 1.5, 0, 0, 2]]
    lines[0].has(**{f"{phase}_ms": lines[0][f"{phase}_ms"] for phase in PHASES})


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_a_prompt_that_is_too_long(rig, caplog, way):
    cluster = await start_cluster(
        rig,
        "nixl" if way == "plain" else "none",
        way=way,
        prefillers=int(way == "plain"),
        max_model_len=64,
    )
    text = f"{SECRET} " * 40
    paths = (COMPLETIONS, CHAT, MESSAGES, RESPONSES)
    asked = [(question(path, text, 2, stream), path) for path in paths for stream in (False, True)]
    for body, path in asked:
        answer = await cluster.pd.post(body, path)
        for line in await lines_of(caplog, answer.headers["x-request-id"], 1 + len(cluster.nodes)):
            line.has(status=400, error="prompt_too_long")
            assert line["prompt_tokens"] > 64


async def test_a_retry_and_the_last_attempt(rig, caplog):
    cluster = await start_cluster(rig, "nixl", "--max-attempts", 2, decoders=2)
    inject(cluster.decoders, "refuse")
    line = await line_of(caplog, await cluster.pd.post(STREAM))
    line.has(status=500, error="failed")
    [retried] = line.why("retried")
    assert retried == f"{line['via'][1]} answered 500"
    assert line.why("not_retried") == ["--max-attempts is 2"]
    assert line["reason"] == f"{line['via'][-1]} answered 500"
    assert line.text.endswith(f": 500 {line['reason']}")


@pytest.mark.parametrize("way", ["plain", "http", "link"])
async def test_a_resumed_stream_counts_as_one_reply(rig, caplog, way):
    cluster = await start_cluster(rig, "nixl", way=way)
    inject(cluster.decoders, "cut", after_tokens=2)
    answer = await cluster.pd.post(question(COMPLETIONS, SECRET, 8, True))
    lines = await lines_of(caplog, answer.headers["x-request-id"], 1 if way == "plain" else 3)
    [line] = [one for one in lines if one["deployment"]]
    line.has(status=200, prompt_tokens=3, completion_tokens=8, error=None)
    assert len(line.why("resumed")) == 1
    if way != "plain":
        cut, whole = (one for one in lines if one is not line)
        cut.has(error="died", model="simulated", via=[f"rank {cluster.decoders[0].address}"])
        whole.has(status=200, estimated=["prompt_tokens", "completion_tokens"])


async def test_what_in_a_request_keeps_it_from_being_resumed(rig, caplog):
    cluster = await start_cluster(rig, "nixl", "--eject-time", 0)
    json_mode = question(CHAT, SECRET, 8, True) | {"response_format": {"type": "json_object"}}
    for body, path, why in [
        (STREAM | {"n": 2}, COMPLETIONS, "it has several sequences"),
        (STREAM | {"presence_penalty": 1}, COMPLETIONS, "it sets `presence_penalty`"),
        (question(MESSAGES, SECRET, 8, True), MESSAGES, "version is too old or unknown"),
        (question(RESPONSES, SECRET, 8, True), RESPONSES, "version is too old or unknown"),
        (json_mode, CHAT, "it was cut in text that a grammar constrains"),
    ]:
        inject(cluster.decoders, "cut", after_tokens=2)
        line = await line_of(caplog, await cluster.pd.post(body, path))
        line.has(status=502, error="died")
        assert why in line.why("not_resumed")[0]
    inject(cluster.decoders, "error_event", after_tokens=2)
    line = await line_of(caplog, await cluster.pd.post(STREAM | {"n": 2}))
    line.has(status=500, error="error_event")
    assert line.why("not_resumed") == ["it has several sequences"]


@pytest.mark.parametrize(
    ("flag", "value", "fault", "why"),
    [
        ("--max-resumes", 0, "cut", "--max-resumes is 0"),
        ("--max-resumes", 1, "cut", "--max-resumes is 1"),
        ("--retry-budget", 0, "error_event", "--retry-budget is used up"),
    ],
)
async def test_a_flag_that_keeps_it_from_being_resumed(rig, caplog, flag, value, fault, why):
    cluster = await start_cluster(rig, "nixl", flag, value)
    inject(cluster.decoders, fault, after_tokens=2, times=2)
    assert (await line_of(caplog, await cluster.pd.post(STREAM))).why("not_resumed") == [why]


async def test_a_decoder_without_token_ids(rig, caplog):
    def cut_short(request):
        request.start_stream()
        request.chunk(b'data: {"choices": [{"index": 0, "text": "a"}]}\n\n')
        request.end_stream()

    engine = await rig.mock(cut_short)
    pd = await rig.pd("--connector", "none", "--decode", engine.address)
    await pd.until_serving()
    line = await line_of(caplog, await pd.post(STREAM))
    assert line.why("not_resumed") == ["its decoder sent no token ids"]


async def test_a_pause_keeps_it_from_being_resumed(rig, caplog):
    pd, engine = await plain(rig, {})
    answer = pd.posting(STREAM | {"max_tokens": 9999})
    await until_tokens([engine], 2)
    await pd.until_status(lambda status: status["oldest_request"]["phase"] == "decode")
    await pd.post(path="/pause?mode=abort")
    line = await line_of(caplog, await answer)
    await pd.post(path="/resume")
    assert line.why("not_resumed") == ["the engines were paused while it ran"]


@pytest.mark.usefixtures("skipping_clock")
async def test_no_decoder_is_left_to_resume_it(rig, caplog):
    pd, engine = await plain(rig, {})
    inject([engine], "hang", after_tokens=2)
    answer = pd.posting(STREAM)
    await until_tokens([engine], 2)
    await engine.stop()
    line = await line_of(caplog, await answer)
    assert (len(line.why("resumed")), len(line.why("not_resumed"))) == (1, 1)
    assert "no decode" in line.why("not_resumed")[0]


async def test_a_suspension_and_a_client_that_leaves(rig, caplog):
    pd, engine = await plain(rig, PREEMPT)
    engine.routes.faults.add(hang := Fault("hang", after_tokens=2, times=2))
    batch = send(pd, "batch", SECRET, 8, stream=True)
    await until_tokens([engine], 2)
    chat = send(pd, "chat", SECRET, 8, stream=True, headers={"x-request-id": "leaves"})
    await until(lambda: not hang.times)
    await until_queued(pd, decoder=1)
    chat.cancel()
    await asyncio.wait([chat])
    left = await line_of(caplog, "leaves")
    left.has(status=499, tenant="chat", error=None, via=[f"decode {engine.address}"])
    line = await line_of(caplog, await batch)
    line.has(status=200, tenant="batch", prompt_tokens=3, completion_tokens=8, error=None)
    assert "higher priority" in line.why("suspended")[0]


async def test_the_parts_of_a_split_request_share_a_line(rig, caplog):
    cluster = await start_cluster(rig, "ascend-simple", decoders=2)
    answer = await cluster.pd.post({"prompt": [SECRET] * 40, "max_tokens": 2})
    line = await line_of(caplog, answer)
    line.has(status=200, parts=40, prompt_tokens=120, completion_tokens=80, estimated=[])
    assert len(line["via"]) == 3
    assert sum(line[f"{phase}_ms"] for phase in PHASES) <= line["ms"] + len(PHASES)


async def test_a_request_that_goes_to_another_deployment(rig, caplog, tmp_path):
    engines = {name: await rig.sim("decode", connector="none") for name in "ab"}
    deployments = {n: {"connector": "none", "decode": [e.address]} for n, e in engines.items()}
    (path := tmp_path / "two.yaml").write_text(yaml.safe_dump({"deployments": deployments}))
    pd = await rig.pd("--config", path)
    await pd.until_members({engine.address: "up" for engine in engines.values()})
    inject([engines["a"]], "refuse", times=9)
    line = await line_of(caplog, await pd.post(STREAM))
    line.has(status=200, deployment="b", error=None)
    assert line.why("rerouted")[0].startswith("left a: ")


async def test_refusals_have_an_id_and_a_line(rig, caplog):
    limited = {"keys": ["private-1 label=old"], "requests-per-minute": 1}
    pd, _ = await plain(rig, tenants(a=limited))
    key = {"authorization": "Bearer private-1"}
    assert (await pd.post(headers=key)).status == 200
    line = await line_of(caplog, await pd.post(STREAM, headers=key))
    line.has(status=429, tenant="a", key="old", error="over_limit")
    assert "requests" in line["reason"]
    line = await line_of(caplog, await pd.post({"model": "x key=y"}, headers=key))
    assert (line["status"], line["model"]) == (404, "x key=y")
    assert " model='x key=y' " in line.text
    broken = await pd.ask("POST", COMPLETIONS, key, data=f'{{"prompt": "{SECRET}')
    (await line_of(caplog, broken)).has(status=400, tenant="a", key="old")
    wrong = {"authorization": "Bearer private-2"}
    for method, path, status in [
        ("POST", COMPLETIONS, 401),
        ("GET", "/v1/models", 401),
        ("POST", "/v1/nothing", 404),
    ]:
        answer = await pd.ask(method, path, wrong)
        assert answer.headers["request-id"] == answer.headers["x-request-id"]
        (await line_of(caplog, answer)).has(status=status, tenant=None, key=None)


async def test_a_full_queue_says_how_large_the_prompt_was(rig, caplog):
    engine = await rig.mock()
    flags = "--connector", "none", "--decode", engine.address, "--max-per-rank", 1
    pd = await rig.pd(*flags, "--queue-size", 0)
    await pd.until_serving()
    running = pd.posting()
    await until(lambda: engine.requests)
    line = await line_of(caplog, await pd.post(STREAM))
    line.has(status=429, error="too_many_requests", estimated=["prompt_tokens"], via=[])
    decoded(engine.requests[0])
    assert (await running).status == 200
