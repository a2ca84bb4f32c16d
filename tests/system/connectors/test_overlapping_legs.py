"""What must hold in the hand-offs whose two legs run at the same time."""

import asyncio

import pytest

from tests.support.mock_engine import decoded
from tests.support.waiting import until
from tests.system.connectors.test_layerwise import BLOCKS, callback_path
from tests.system.connectors.test_mooncake import bootstrap
from tests.system.relay.test_memory import bodies_alive

pytestmark = pytest.mark.usefixtures("skipping_clock")

__all__ = ["bodies_alive", "bootstrap"]


@pytest.mark.parametrize("ending", ["decoder first", "decoder refuses", "prefiller fails"])
async def test_a_body_is_freed_however_legs_that_run_together_end(
    rig, start, bootstrap, prefiller, decoder, bodies_alive, ending
):
    pd = await start("mooncake", "--max-attempts", 1, prefiller_options=f",kv={bootstrap.address}")
    posting = pd.posting()
    prefill, decode = await prefiller.next_request(), await decoder.next_request()
    assert bodies_alive()
    {
        "decoder first": lambda: decoded(decode),
        "decoder refuses": lambda: decode.reply({"error": "no"}, 400),
        "prefiller fails": lambda: prefill.reply({}, 500),
    }[ending]()
    await posting
    await rig.books_at_zero()
    await until(lambda: not bodies_alive())


@pytest.mark.parametrize("ending", ["no callback", "client leaves", "prefill is retried"])
async def test_a_body_is_freed_however_a_decode_that_comes_first_ends(
    rig, start, prefiller, decoder, bodies_alive, ending
):
    pd = await start("ascend-layerwise")
    posting = pd.posting()
    decode = await decoder.next_request()
    assert bodies_alive()
    if ending == "prefill is retried":
        await pd.post(BLOCKS, callback_path(pd, decode))
        (await prefiller.next_request()).reply({}, 500)
        (await prefiller.next_request()).reply({})
    if ending == "client leaves":
        posting.cancel()
    else:
        decoded(decode)
    await asyncio.wait([posting])
    await rig.books_at_zero()
    await until(lambda: not bodies_alive())


async def test_prompts_that_leave_the_queue_together_go_to_different_ranks(
    start, bootstrap, prefiller, decoder
):
    bootstrap.pages["/query"] = {str(rank): {"engine_id": f"e{rank}"} for rank in range(4)}
    options = f",kv={bootstrap.address}"
    pd = await start("mooncake", "--max-per-prefiller", 4, prefiller_options=options)
    postings = [pd.posting() for _ in range(8)]
    await pd.until_status(lambda status: status["waiting"]["prefiller"] == 4)
    for _ in range(2):
        batch = [await prefiller.next_request() for _ in range(4)]
        assert sorted(one.headers["x-data-parallel-rank"] for one in batch) == list("0123")
        for prefill in batch:
            prefill.reply({})
    for _ in postings:
        decoded(await decoder.next_request())
    await asyncio.gather(*postings)
