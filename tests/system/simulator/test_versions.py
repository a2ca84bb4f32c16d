"""What each version of vLLM does with the fields on which a front door relies."""

import pytest

from engine_sim.language import tokenize
from tests.support.replies import question, right_answer, right_text, words
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES
from tests.system.simulator.agents import TOOLS

CONTEXT = 256


@pytest.mark.parametrize(
    ("version", "connector", "flag", "obeys"),
    [
        ("0.26", "nixl", False, False),
        ("0.35", "none", False, True),
        ("0.36", "nixl", False, True),
        ("0.36", "none", False, False),
        ("0.36", "offloading", False, False),
        ("0.36", "lmcache", False, False),
        ("0.36", "lmcache", True, True),
    ],
)
async def test_whether_a_chat_obeys_token_ids(rig, version, connector, flag, obeys):
    config = {"version": version, "connector": connector, "enable_prompt_token_ids": flag}
    engine = await rig.sim("decode", **config)
    ids = {"kv_transfer_params": {"prompt_token_ids": tokenize("other")}}
    answer = await engine.client.post(question(CHAT, "hi") | ids, CHAT)
    assert answer.texts == [right_text("other", 6) if obeys else right_answer(CHAT, "hi")]


@pytest.mark.parametrize("version", ["0.26", "0.32"])
@pytest.mark.parametrize("path", ROUTES)
async def test_a_route_that_checks_the_salt_obeys_it(rig, version, path):
    engine, body = await rig.sim("decode", version=version), question(path, words(40))
    knows = (version, path) != ("0.26", MESSAGES)
    answers = [await engine.client.post(body | {"cache_salt": salt}, path) for salt in (1, *"ab")]
    assert [answer.status for answer in answers] == [400 if knows else 200, 200, 200]
    assert answers[-1].cached_tokens == (0 if knows else 32)


@pytest.mark.parametrize("salt", ["", "a" * 129, "a/b", "a@b"])
async def test_some_salts_are_refused(rig, salt):
    answer = await (await rig.sim("decode")).client.post({"prompt": "hi", "cache_salt": salt})
    assert "cache_salt" in answer.error


@pytest.mark.parametrize(("version", "kept"), [("0.26", CONTEXT - 100), ("0.32", CONTEXT - 1)])
async def test_how_much_of_a_long_prompt_is_kept(rig, version, kept):
    engine = await rig.sim("decode", version=version, max_model_len=CONTEXT)
    body = question(COMPLETIONS, words(300), 100) | {"truncate_prompt_tokens": -1}
    answer = await engine.client.post(body | {"return_token_ids": True})
    assert answer.json["choices"][0]["prompt_token_ids"] == tokenize(words(300))[-kept:]
    body = question(RESPONSES, words(300), 100) | {"truncation": "auto"}
    assert (await engine.client.post(body, RESPONSES)).usage["input_tokens"] == kept


async def test_a_hand_off_between_differently_cut_prompts_gives_wrong_text(rig):
    config = {"version": "0.26", "max_model_len": CONTEXT}
    prefiller, decoder = [await rig.sim(role, **config) for role in ("prefill", "decode")]
    body = question(COMPLETIONS, words(300), 100) | {"truncate_prompt_tokens": -1}
    leg = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    params = (await prefiller.client.post(body | leg)).json["kv_transfer_params"]
    right = await decoder.client.post(body | {"cache_salt": "apart"})
    assert (await decoder.client.post(body | {"kv_transfer_params": params})).texts != right.texts


@pytest.mark.parametrize(("version", "status"), [("0.35", 200), ("0.36", 400)])
async def test_whether_responses_know_min_tokens(rig, version, status):
    engine = await rig.sim("prefill", version=version)
    body = question(RESPONSES, "hi", 1) | {"min_tokens": 5}
    assert (await engine.client.post(body, RESPONSES)).status == status


@pytest.mark.parametrize(("version", "calls"), [("0.32", False), ("0.35", True)])
async def test_whether_tools_may_be_declared_in_the_input(rig, version, calls):
    engine = await rig.sim("decode", version=version, parser="trimming")
    items = [{"type": "additional_tools", **TOOLS}, {"role": "user", "content": "hi"}]
    output = (await engine.client.post({"input": items}, RESPONSES)).json["output"]
    assert any(item["type"] == "function_call" for item in output) == calls
