"""Batch clients, with their SDK's own retries, on a cluster that is far too small for them."""

import asyncio
import importlib

import pytest

from engine_sim.scheduler import Collective
from tests.support.replies import right_answer
from tests.support.rig import CHAT, MESSAGES
from tests.system.clients.sdks import KEY, MODEL, TEXT, TURNS, options

pytestmark = pytest.mark.usefixtures("skipping_clock")

REQUEST = {"model": MODEL, "messages": TURNS, "max_tokens": 6, "stream": True}


async def by_openai(client):
    chunks = await client.chat.completions.create(**REQUEST)
    text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
    assert text == right_answer(CHAT, TEXT)


async def by_anthropic(client):
    events = [event async for event in await client.messages.create(**REQUEST)]
    text = "".join(event.delta.text for event in events if event.type == "content_block_delta")
    assert text == right_answer(MESSAGES, TEXT)


@pytest.fixture(params=["openai", "anthropic"])
def run_batch(request, rig):
    """Send all the requests at once, and return how many of them the proxy has refused."""
    sdk = importlib.import_module(request.param)

    async def run(count, *flags):
        engine = await rig.sim("decode", collective=Collective(1, 0.05))
        pd = await rig.pd("--connector", "none", "--decode", engine.address, *flags)
        await pd.until_serving()
        connect, ask, url = (
            (sdk.AsyncOpenAI, by_openai, f"{pd.url}/v1")
            if request.param == "openai"
            else (sdk.AsyncAnthropic, by_anthropic, pd.url)
        )
        statuses = []

        async def note(response):
            statuses.append(response.status_code)

        given = options(sdk, url, KEY)
        del given["max_retries"], given["timeout"]
        given["http_client"].event_hooks["response"].append(note)
        async with connect(**given) as client:
            await asyncio.gather(*(ask(client) for _ in range(count)))
        return statuses.count(429)

    return run


async def test_streams_that_have_their_head_are_all_served(run_batch):
    flags = ("--max-per-rank", 4, "--sse-keep-alive-interval", 0.25, "--queue-timeout", 1)
    assert await run_batch(25, *flags) == 0


async def test_retries_are_spread_out_so_that_a_small_queue_takes_them_all(run_batch, monkeypatch):
    """If all came back together, each of the three waves would serve two."""
    draws = iter(range(100))
    monkeypatch.setattr(
        "pd_proxy.admission.places.uniform",
        lambda low, high: low + (high - low) * (next(draws) % 5) / 4,
    )
    flags = ("--max-per-rank", 1, "--queue-size", 1, "--queue-timeout", 6)
    assert await run_batch(9, *flags) >= 7
