"""A decoder that does not pull may begin its garbage with the right token."""

import pytest

from tests.system.fleet.parts import all_up, findings


def saying(text):
    return lambda it: it.reply({"choices": [{"text": text(it), "finish_reason": "length"}]})


async def with_garbage(rig, garbage):
    """The prefiller's token is the prompt's first letter, and the decoder's is always the same."""
    prefiller = await rig.mock(first_letter := saying(lambda request: request.json["prompt"][0]))
    decoder = await rig.mock(constant := saying(lambda _: garbage))
    prefiller.answer_question, decoder.answer_question = first_letter, constant
    members = ("--prefill", prefiller.address, "--decode", decoder.address)
    pd = await rig.pd("--connector", "ascend-simple", "--outage-grace", 0, *members)
    await all_up(pd)
    return pd, decoder


async def status_for(pd, prompt):
    return (await pd.post({"prompt": prompt})).status


@pytest.mark.parametrize("garbage", ["x", "a"], ids=["never right in a trial", "once right in it"])
async def test_one_token_that_agrees_proves_no_pair_however_often(rig, garbage):
    pd, _ = await with_garbage(rig, garbage)
    for _ in range(4):
        await status_for(pd, garbage)
    assert await status_for(pd, "y") == 503


async def test_after_a_failed_trial_only_a_new_trial_counts(rig, monkeypatch):
    monkeypatch.setattr("pd_proxy.discovery.fixed_peers._REST", 0)
    pd, decoder = await with_garbage(rig, "x")
    assert await status_for(pd, "y") == 503
    assert not findings(await pd.status(), "pair")
    assert await status_for(pd, "x") == 503
    decoder.answer_question = saying(lambda request: request.json["prompt"][0])
    assert await status_for(pd, "x") == 200
