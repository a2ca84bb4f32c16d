"""What a DP proxy does with the requests of a router that is not a Lockstep front door."""

import pytest

from tests.support.mock_engine import KV_PARAMS, decoded
from tests.support.rig import CHAT, COMPLETIONS, RESPONSES

HANDED_OFF = {"kv_transfer_params": KV_PARAMS}
MESSAGES = {"messages": [{"role": "user", "content": "hi"}]}


@pytest.fixture
async def node(rig):
    rank = await rig.mock(decoded)
    node = await rig.dp("--rank", rank.address)
    node.rank = rank
    await node.until_serving()
    return node


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"prompt": ["a", "b"]}),
        (COMPLETIONS, {"prompt": [[1, 2], [3]]}),
        (COMPLETIONS, {"prompt": "a", "n": 2}),
        (COMPLETIONS, {"prompt": "a", "use_beam_search": True}),
        (CHAT, MESSAGES | {"n": 2}),
    ],
)
async def test_several_sequences_do_not_share_one_set_of_kv_parameters(node, path, fields):
    assert (await node.post(fields | HANDED_OFF, path)).status == 200
    assert (await node.post(fields | {"vllm_xargs": HANDED_OFF | {"a": 1}}, path)).status == 200
    sent = [request.json for request in node.rank.requests]
    assert sent == [fields, fields | {"vllm_xargs": {"a": 1}}]


@pytest.mark.parametrize("prompt", ["a", ["a"], [1, 2], [[1, 2]]])
async def test_one_sequence_keeps_its_kv_parameters(node, prompt):
    body = {"prompt": prompt, "n": 1} | HANDED_OFF
    assert (await node.post(body)).status == 200
    assert [request.json for request in node.rank.requests] == [body]


@pytest.mark.parametrize(
    "field", [{"previous_response_id": "resp_1"}, {"conversation": "c"}, {"background": True}]
)
async def test_a_response_that_needs_a_store_is_refused(node, field):
    answer = await node.post({"input": "hi"} | field, RESPONSES)
    assert (answer.status, [answer.json["error"]["param"]]) == (400, list(field))
    assert node.rank.requests == []
