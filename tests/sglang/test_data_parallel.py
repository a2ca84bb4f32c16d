"""Two real DP ranks on each side."""

import pytest

from tests.sglang.engines import start_engines
from tests.sglang.requests import APIS, ask, output_of

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_each_rank_is_a_member(cluster, engines, model, front_door):
    pair = await start_engines(cluster, model, "prefill", "decode", ranks=2)
    pd = await front_door(prefill=pair[:1], decode=pair[1:], members=4)
    for path in APIS:
        before = [await engine.received() for engine in pair]
        for city in ("Rome", "Oslo"):
            body = ask(path, f"Tell me about {city}.", 24, True)
            right = await engines.plain.client.post(body, path)
            assert output_of(await pd.post(body, path)) == output_of(right)
        after = [await engine.received() for engine in pair]
        assert after == [[count + 1 for count in ranks] for ranks in before], path
    [report] = (await pd.post(b"", "/check")).json["deployments"]
    assert (report["kv_moved"], report["findings"]) == (2, [])
