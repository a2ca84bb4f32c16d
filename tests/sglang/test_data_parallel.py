"""Two real DP ranks on each side."""

import pytest

from tests.sglang.engines import start_engines
from tests.support.replies import question
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_each_rank_is_a_member(cluster, engines, model, front_door):
    pair = await start_engines(cluster, model, "prefill", "decode", flags=["--dp-size", 2])
    pd = await front_door(prefill=pair[:1], decode=pair[1:], members=4)
    for path in (COMPLETIONS, CHAT, MESSAGES, RESPONSES):
        before = [await engine.received() for engine in pair]
        for city in ("Rome", "Oslo"):
            body = question(path, f"Tell me about {city}.", 24, True, "smol")
            right = await engines.plain.client.post(body, path)
            assert (await pd.post(body, path)).texts == right.texts
        after = [await engine.received() for engine in pair]
        assert after == [[count + 1 for count in ranks] for ranks in before], path
    [report] = (await pd.post(b"", "/check")).json["deployments"]
    assert (report["kv_moved"], report["findings"]) == (2, [])
