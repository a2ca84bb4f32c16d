"""Long streams move a few at a time, and cost no more memory afterwards."""

import gc
import tracemalloc

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.replies import question, right_answer, without_comments, words
from tests.support.rig import CHAT, COMPLETIONS
from tests.support.waiting import settled, until
from tests.system.fleet.parts import all_up, plain, split
from tests.system.tenants.parts import suspensions, until_tokens

pytestmark = pytest.mark.usefixtures("skipping_clock")


def bytes_in_large_buffers_of_the_proxy():
    gc.collect()
    traces = (one for one in tracemalloc.take_snapshot().traces if one.size > 20_000)
    ours = ("/pd_proxy/", "/proxy_core/")
    return sum(one.size for one in traces if any(it in one.traceback[0].filename for it in ours))


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
async def test_a_moved_stream_keeps_one_copy_of_its_token_ids(rig, fleet, path):
    prefiller, old, new = [await rig.sim(role) for role in ("prefill", "decode", "decode")]
    pd = await fleet(split(prefiller, old))
    for decoder in (old, new):
        decoder.routes.faults.add(Fault("hang", after_tokens=3))
    tracemalloc.start()
    try:
        stream = pd.posting(question(path, words(10_000), 20, True), path)
        await until_tokens([old], 3)
        await pd.post({"type": "decode", "instances": new.address}, "/instances/add")
        await all_up(pd, 3)
        before = bytes_in_large_buffers_of_the_proxy()
        await pd.post({"instances": old.address, "move": True}, "/instances/drain")
        await until(lambda: stat([new], "requests")[0] and stat([new], "tokens")[0] >= 3)
        await settled(lambda: stat([new], "tokens"), 0.2)
        assert 100_000 < bytes_in_large_buffers_of_the_proxy() < 1.1 * before
    finally:
        tracemalloc.stop()
    stream.cancel()


async def test_a_stream_runs_on_until_its_turn_to_move(rig, fleet):
    old, new = [await rig.sim("decode") for _ in range(2)]
    pd = await fleet(plain(old))
    # The proxy takes a prompt for as long as its bytes say, until an engine has counted it.
    texts = [f"{number} " + "x" * 2_000_000 for number in range(4)]
    old.routes.faults.add(Fault("hang", after_tokens=2, times=len(texts)))
    streams = [pd.posting(question(COMPLETIONS, text, 6, True)) for text in texts]
    await until_tokens([old], 2 * len(texts))
    await pd.post({"type": "decode", "instances": new.address}, "/instances/add")
    await all_up(pd, 2)
    new.routes.faults.add(Fault("delay", seconds=2, times=len(texts)))
    await pd.post({"instances": old.address, "move": True}, "/instances/drain")
    assert 0 < await settled(lambda: suspensions(pd), 0.5) < len(texts)
    for text, stream in zip(texts, streams, strict=True):
        assert without_comments(await stream).texts == [right_answer(COMPLETIONS, text)]
