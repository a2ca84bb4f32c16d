import pytest
import zmq

from tests.support.mock_engine import decoded, prefilled
from tests.support.rig import MESSAGES
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("skipping_clock")


@pytest.fixture
async def start(rig):
    async def start(prefill_models, decode_models):
        prefillers = [await rig.mock(prefilled) for _ in prefill_models]
        decoders = [await rig.mock(decoded) for _ in decode_models]
        for engine, models in zip(
            prefillers + decoders, prefill_models + decode_models, strict=True
        ):
            engine.models = list(models) or None
        pd = await rig.pd(
            *(f"--prefill={engine.address}" for engine in prefillers),
            *(f"--decode={engine.address}" for engine in decoders),
        )
        await pd.until_members({engine.address: "up" for engine in prefillers + decoders})
        return pd, prefillers, decoders

    return start


def asked_of(engines):
    return ["".join(r.json.get("model", "-") for r in engine.requests) for engine in engines]


async def test_each_model_has_its_own_rotation(start):
    pd, prefillers, decoders = await start(["a", "b"], ["a", "a", "b", "b"])
    for model in "abababab":
        assert (await pd.post({"model": model})).status == 200
    assert asked_of(prefillers + decoders) == ["aaaa", "bbbb", "aa", "aa", "bb", "bb"]


async def test_an_unknown_model_is_404_in_the_routes_shape(start):
    pd, prefillers, _ = await start(["ab"], [""])
    answer = await pd.post({"model": "c"})
    assert (answer.status, answer.json["error"]["param"]) == (404, "model")
    assert answer.error == "The model `c` does not exist. This cluster has: a, b."
    assert (await pd.post({"model": "c"}, MESSAGES)).json == {
        "type": "error",
        "error": {"type": "not_found_error", "message": answer.error},
    }
    assert prefillers[0].requests == []


async def test_a_known_model_without_a_live_member_is_503(rig, start):
    pd, prefillers, decoders = await start(["abc"], ["a", "b"])
    await decoders[1].stop()
    await pd.until_status(lambda status: status["members"][2]["state"] == "down")
    for model, cause in (("b", "is down"), ("c", "none has it")):
        answer = await pd.post({"model": model})
        assert answer.status == 503
        assert cause in answer.error
    await decoders[0].stop()
    await pd.until_serving(False)
    assert (await pd.post({"model": "unknown"})).status == 503
    assert prefillers[0].requests == []


async def test_a_model_whose_members_have_left_is_still_known(rig, start):
    pd, *_ = await start([""], ["a"])
    engine = await rig.mock(decoded)
    engine.models = ["b"]
    dealer = rig.peer(zmq.DEALER, pd.register)
    await dealer.send(type="D", http_address=engine.address)
    await pd.until_status(lambda status: [m["state"] for m in status["members"]] == ["up"] * 3)
    await dealer.send(type="GOODBYE", role="D", http_address=engine.address)
    await pd.until_status(lambda status: len(status["members"]) == 2)
    assert (await pd.post({"model": "b"})).status == 503


async def test_without_a_model_both_legs_get_the_same_one(start):
    pd, prefillers, decoders = await start(["b", "a"], ["c", "a", "b"])
    for _ in range(3):
        await pd.post()
    assert asked_of(prefillers + decoders) == ["", "aaa", "", "aaa", ""]
    pd, *_ = await start(["a"], ["b"])
    assert "by both a prefiller and a decoder" in (await pd.post()).error


async def test_an_adapter_loaded_on_one_rank_is_found_at_once(rig):
    prefiller, ranks = await rig.mock(prefilled), [await rig.mock(decoded) for _ in range(2)]
    for engine in (prefiller, *ranks):
        engine.models = ["a"]
    pd = await rig.pd("--prefill", prefiller.address)
    await rig.dp(*(f"--rank={rank.address}" for rank in ranks), pd=pd)
    await pd.until_serving()
    prefiller.models = ranks[1].models = ["a", "b"]

    async def served():
        return (await pd.post({"model": "b"})).status == 200

    await until(served)
    assert await served()
    assert asked_of(ranks) == ["", "bb"]


@pytest.mark.parametrize("path", ["/tokenize", "/detokenize", "/v1/messages/count_tokens"])
async def test_tokenizing_is_forwarded_and_takes_no_turn(rig, start, path):
    pd, prefillers, decoders = await start(["a", "b"], ["a", "b"])
    prefillers[1].answer = lambda request: request.reply(b'{"count": 1}')
    body = b'{"model": "b", "prompt": "x"}'
    assert (await pd.post(body, path)).body == b'{"count": 1}'
    assert [(r.target, r.body) for r in prefillers[1].requests] == [(path, body)]
    assert (await pd.post({"model": "c"}, path)).status == 404
    node = await rig.dp("--rank", decoders[0].address)
    await node.until_serving()
    assert (await node.post(body, path)).texts == ["decoded"]
    for proxy in (pd, node):
        assert not any(member["requests"] for member in (await proxy.status())["members"])
