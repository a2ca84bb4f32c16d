import re

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster
from tests.support.mock_engine import decoded
from tests.support.replies import right_text
from tests.support.waiting import settled, until

pytestmark = pytest.mark.usefixtures("skipping_clock")

BLOCKS = b'{"request_id": "x-1", "remote_block_ids": [[3, 4]], "new": 1.10}'


def callback_path(pd, decode):
    return decode.json["kv_transfer_params"]["metaserver"].removeprefix(pd.url)


async def test_the_callback_starts_one_prefill(start, prefiller, decoder):
    pd = await start("ascend-layerwise")
    posting = pd.posting()
    decode = await decoder.next_request()
    path = callback_path(pd, decode)
    assert decode.json["kv_transfer_params"] == {
        "do_remote_decode": False,
        "do_remote_prefill": True,
        "metaserver": pd.url + path,
    }
    assert prefiller.requests == []
    for body in (BLOCKS, b'{"remote_host": "another"}'):
        assert (await pd.post(body, path)).json == {"status": "ok"}
    prefill = await prefiller.next_request()
    assert BLOCKS in prefill.body
    assert prefill.headers["x-request-id"] == decode.headers["x-request-id"]
    prefill.reply({})
    await pd.post(BLOCKS, path)
    assert await settled(lambda: len(prefiller.requests)) == 1
    decoded(decode)
    assert (await posting).texts == ["decoded"]
    assert (await pd.post(BLOCKS, path)).status == 404


async def test_the_url_cannot_be_worked_out(start, prefiller, decoder):
    pd = await start("ascend-layerwise")
    postings = [pd.posting() for _ in range(2)]
    decodes = [await decoder.next_request() for _ in range(2)]
    paths = {callback_path(pd, decode) for decode in decodes}
    assert len(paths) == 2
    assert all(re.fullmatch("/v1/metaserver/[0-9a-f]{32}", path) for path in paths)
    for guess in ("", "/" + decodes[0].headers["x-request-id"]):
        assert (await pd.post(BLOCKS, "/v1/metaserver" + guess)).status == 404
    assert (await pd.post(b"[]", paths.pop())).status == 400
    assert prefiller.requests == []
    for posting in postings:
        posting.cancel()


async def test_the_url_is_at_the_advertised_address(start, decoder):
    decoder.answer = decoded
    await (await start("ascend-layerwise", "--advertise", "https://front.example:1")).post()
    url = decoder.requests[0].json["kv_transfer_params"]["metaserver"]
    assert url.startswith("https://front.example:1/v1/metaserver/")


async def test_a_decoder_that_needs_no_prefill_is_counted(start, prefiller, decoder):
    decoder.answer = decoded
    pd = await start("ascend-layerwise")
    assert (await pd.post()).texts == ["decoded"]
    assert (await pd.status())["local_prefills"]["no_callback"] == 1
    assert prefiller.requests == []


async def test_callbacks_that_repeat_or_never_come(rig, caplog):
    cluster = await start_cluster(
        rig, "ascend-layerwise", "--handoff-timeout", 0.5, "--max-attempts", 1
    )
    for kind in ("repeat_signal", "no_signal"):
        cluster.decoders[0].routes.faults.add(Fault(kind))
    assert (await cluster.pd.post()).texts == [right_text("hi", 16)]
    answer = await cluster.pd.post()
    assert answer.status == 504
    assert f"did not call back at {cluster.pd.url} in 0.5 s" in caplog.text
    assert cluster.prefilled("requests") == 1
    await until(lambda: not cluster.decoded("open"))
