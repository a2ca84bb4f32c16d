"""Through the hand-off, real SGLang gives the greedy tokens of a plain server."""

import json
import secrets
import subprocess
import sys

import pytest

from tests.sglang.engines import OPERATORS_KEY
from tests.sglang.requests import ANSWER, APIS, CALL, COUNTING, GENERATE, ask, output_of
from tests.support.chats import said
from tests.support.replies import question
from tests.support.rig import CHAT, COMPLETIONS, bearer
from tests.support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="session")

STEERING = {"bootstrap_host": "2.2.2.2", "bootstrap_room": 7, "routed_dp_rank": 5, "rid": "a"}


@pytest.fixture(params=["straight", "dp_proxy", "plain"])
def start(request, engines, front_door):
    members = {
        "straight": {"prefill": [engines.prefiller], "decode": [engines.decoder]},
        "dp_proxy": {"prefill": [engines.prefiller], "nodes": [engines.decoder]},
        "plain": {"decode": [engines.plain], "connector": "none"},
    }
    return lambda *flags: front_door(*flags, **members[request.param])


async def test_every_route_gives_a_plain_servers_tokens(engines, start):
    pd = await start()
    for path in APIS:
        for stream in (False, True):
            text = COUNTING["prompt"] if path in (COMPLETIONS, GENERATE) else "Tell me about Paris."
            body = ask(path, text, 30, stream)
            right, answer = (
                await engines.plain.client.post(body, path),
                await pd.post(body | STEERING, path),
            )
            assert any(output_of(right)), right.body
            assert output_of(answer) == output_of(right), (path, stream)
    for body in (ANSWER, CALL):
        assert said(await pd.post(body, CHAT)) == said(await engines.plain.client.post(body, CHAT))


async def test_lists_samples_and_prompt_logprobs(engines, start):
    pd, plain = await start(), engines.plain.client
    body = question(COMPLETIONS, ["1, 2, 3, 4,", "a, b, c, d,"], 4, model="smol") | {"n": 2}
    right, answer = await plain.post(body), await pd.post(body)
    assert answer.texts == right.texts
    assert answer.usage["total_tokens"] == right.usage["total_tokens"]
    body = question(COMPLETIONS, "1, 2, 3, 4,", 3, model="smol") | {"echo": True, "logprobs": 1}
    right, ours = [(await one.post(body)).json["choices"][0]["logprobs"] for one in (plain, pd)]
    assert ours["tokens"] == right["tokens"]
    assert ours["token_logprobs"][1:] == pytest.approx(right["token_logprobs"][1:], abs=1e-3)


async def test_tenants_have_caches_of_their_own(start, tmp_path):
    config, log = tmp_path / "lockstep.yaml", tmp_path / "usage.jsonl"
    tenants = {name: {"keys": [name], "priority": name} for name in ("high", "low")}
    config.write_text(json.dumps({"tenants": tenants}))
    pd = await start("--config", config, "--usage-log", log)
    for path in (path for path in APIS if path != GENERATE):
        body = question(path, f"{secrets.token_hex(8)} " + "and so on " * 20, 2, model="smol")
        answers = [await pd.post(body, path, bearer(key)) for key in ("high", "high", "low")]
        assert [answer.status for answer in answers] == [200] * 3
        first, again, other = (answer.cached_tokens or 0 for answer in answers)
        assert (first <= 16, again >= 64, other <= 16) == (True, True, True), path
    lines = await until(lambda: len(found := log.read_text().splitlines()) >= 12 and found)
    assert {json.loads(line)["completion_tokens"] for line in lines} == {2}


@pytest.mark.parametrize("mode", ["wait", "keep", "abort"])
async def test_a_pause(engines, start, mode):
    pd, right = await start(), said(await engines.plain.client.post(COUNTING))
    stream = pd.posting(COUNTING)
    await pd.until_status(
        lambda status: any(one["recent_ms"] for one in status["members"] if one["role"] == "decode")
    )
    paused = await pd.post(b"", f"/pause?mode={mode}")
    try:
        assert paused.status == 200, paused.body
        held = pd.posting(COUNTING)
        await pd.until_status(lambda status: status["waiting"].get("pause") == 1)
    finally:
        assert (await pd.post(b"", "/resume")).status == 200
    assert said(await held) == right
    error, _, text, *_ = said(await stream)
    assert (bool(error), right[2].startswith(text)) == (mode == "abort", True)
    assert mode == "abort" or text == right[2]


async def test_a_check_passes_and_then_names_a_wrong_connector(engines, front_door):
    members = {"prefill": [engines.prefiller], "decode": [engines.decoder]}

    def check(pd):
        command = [
            sys.executable,
            "-m",
            "lockstep_cli",
            "check",
            pd.url,
            "--admin-key",
            OPERATORS_KEY,
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.returncode, " ".join(done.stdout.split())

    code, report = check(await front_door(**members))
    assert code == 0, report
    code, report = check(await front_door(**members, connector="nixl", members=0))
    assert code == 1
    assert "it runs SGLang, but the connector is for vLLM" in report
    assert "--connector sglang" in report
