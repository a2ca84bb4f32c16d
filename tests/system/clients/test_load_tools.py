"""Requests as guidellm 0.8.1 words them."""

import pytest

from engine_sim.faults import Fault
from tests.support.replies import question, right_answer
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.system.clients.sdks import KEY, TEXT, TURNS_TOKENS

WITH_KEY = {"Authorization": f"Bearer {KEY}"}
RUNNING_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


@pytest.mark.parametrize(
    ("path", "field", "kind"),
    [
        (CHAT, "messages", "text"),
        (MESSAGES, "messages", "text"),
        (RESPONSES, "input", "input_text"),
    ],
)
async def test_a_text_part_is_the_same_prompt_as_its_text(rig, path, field, kind):
    engine = await rig.sim("decode")
    turns = [{"role": "user", "content": [{"type": kind, "text": TEXT}]}]
    answer = await engine.client.post(question(path, TEXT) | {field: turns}, path)
    assert answer.texts == [right_answer(path, TEXT)]
    assert TURNS_TOKENS in (answer.usage.get("prompt_tokens"), answer.usage.get("input_tokens"))


@pytest.mark.parametrize(("path", "opening"), [(COMPLETIONS, []), (CHAT, [0])])
async def test_every_event_has_the_usage_so_far_even_across_a_resume(cluster, path, opening):
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=3))
    body = question(path, TEXT, stream=True) | RUNNING_USAGE | {"ignore_eos": True}
    answer = await cluster.pd.post(body, path, WITH_KEY)
    assert answer.texts == [right_answer(path, TEXT)]
    usages = [event["usage"] for event in answer.events[:-1]]
    assert [usage["completion_tokens"] for usage in usages] == [*opening, 1, 2, 3, 4, 5, 6, 6]
    assert len({usage["prompt_tokens"] for usage in usages}) == 1
    assert (await cluster.recovery())["resumes"] == 1
