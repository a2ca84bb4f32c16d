"""A real NIXL decoder stops for longer than the KV lease, or is only slow for that long."""

import asyncio
import contextlib
import itertools
import signal
import time
from dataclasses import dataclass, replace

import psutil
import pytest
import pytest_asyncio

from lockstep_cli.local_cluster import LocalCluster
from tests.support.replies import question
from tests.support.rig import COMPLETIONS, Client
from tests.support.waiting import until
from tests.vllm.engines import (
    BLOCK_TOKENS,
    START_SECONDS,
    metric,
    nixl,
    prompt_length,
    start_engine,
    story,
)

pytestmark = pytest.mark.asyncio(loop_scope="session")

LEASE = 12
SEATS = 2
# The prefiller has few blocks, so that a few prompts write over all that are free.
PREFILLER_BLOCKS = 18
PATIENCE = 120


@dataclass
class Pair:
    cluster: LocalCluster
    prefiller: Client
    decoder: Client
    engine_core: psutil.Process

    async def prefills(self):
        return await metric([self.prefiller], "request_success_total")

    async def expired(self):
        return await metric([self.prefiller], "nixl_num_kv_expired_reqs_total")

    async def late_reads(self):
        return await metric([self.prefiller], "nixl_num_notifications_after_expiry_total")

    async def until_decoder_has(self, **gauges):
        async def has_them():
            await asyncio.sleep(0.1)
            seen = {name: await metric([self.decoder], f"num_requests_{name}") for name in gauges}
            return seen == gauges

        await until(has_them, PATIENCE)


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def pair():
    lease = {"kv_connector_extra_config": {"kv_lease_duration": LEASE}}
    async with LocalCluster() as cluster:
        few_blocks = ("--num-gpu-blocks-override", PREFILLER_BLOCKS)
        prefiller = start_engine(cluster, "prefiller", nixl("kv_producer") | lease, few_blocks)
        decoder = start_engine(
            cluster,
            "decoder",
            nixl("kv_consumer") | lease,
            ("--max-num-seqs", SEATS),
            {"VLLM_SERVER_DEV_MODE": "1"},
        )
        for engine in (prefiller, decoder):
            await cluster.wait_until(engine, seconds=START_SECONDS)
        children = psutil.Process(decoder.process.pid).children(recursive=True)
        [core] = [child for child in children if "EngineCore" in " ".join(child.cmdline())]
        yield Pair(cluster, *(Client(cluster.http, one.port) for one in (prefiller, decoder)), core)


@pytest_asyncio.fixture(loop_scope="session")
async def doors(pair):
    """New front doors for each test: one names the decoder, and one has it behind a DP proxy."""
    async with LocalCluster() as cluster:
        flags = ("--kv-lease", LEASE, "--prefill", pair.prefiller.address)
        direct = cluster.pd_proxy(*flags, "--decode", pair.decoder.address)
        linked = cluster.pd_proxy(*flags)
        cluster.dp_proxy(linked, "--rank", pair.decoder.address)
        for door in (direct, linked):
            await cluster.wait_until(door)
        yield {
            "direct": Client(cluster.http, direct.port),
            "through a DP proxy": Client(cluster.http, linked.port),
        }


def ask(text, limit=12, stream=False):
    return question(COMPLETIONS, text, limit, stream, "smol")


def recital(name):
    """Longer than a block. The answer is the name, which only the first block holds."""
    filler = " ".join(f"Day {day} was quiet." for day in range(22))
    return f"The secret word is {name}. {filler} Remember: the secret word is"


@contextlib.asynccontextmanager
async def seats_taken(pair):
    """Meanwhile new requests wait inside the decoder, with their KV unread."""
    endless = ask("Once", 2000) | {"ignore_eos": True}
    sitters = [pair.decoder.posting(endless) for _ in range(SEATS)]
    try:
        await pair.until_decoder_has(running=SEATS, waiting=0)
        yield
    finally:
        for sitter in sitters:
            sitter.cancel()


@contextlib.asynccontextmanager
async def paused(pair):
    assert (await pair.decoder.post(path="/pause?mode=keep")).status == 200
    try:
        yield
    finally:
        await pair.decoder.post(path="/resume")


@contextlib.asynccontextmanager
async def frozen(pair):
    pair.engine_core.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        pair.engine_core.send_signal(signal.SIGCONT)


async def cases(single, doors, prompts):
    """Each way in, streamed and not, with a prompt of its own and a plain engine's answer."""
    ways = itertools.product(doors, (False, True))
    bodies = {way: ask(prompt, stream=way[1]) for way, prompt in zip(ways, prompts, strict=True)}
    answers = await asyncio.gather(*map(single.post, bodies.values()))
    assert sorted(prompt_length(one) > BLOCK_TOKENS for one in answers) == [False] * 2 + [True] * 2
    return bodies, {way: answer.texts for way, answer in zip(bodies, answers, strict=True)}


async def send_until_they_wait(pair, doors, bodies):
    postings = {way: doors[way[0]].posting(body) for way, body in bodies.items()}
    await pair.until_decoder_has(waiting=len(postings))
    return postings


async def texts_of(postings):
    answers = {way: await posting for way, posting in postings.items()}
    return {way: one.texts if one.status == 200 else one.body for way, one in answers.items()}


def capital(country):
    return f"The capital of {country} is"


@pytest.mark.parametrize(
    ("halted", "prompts"),
    [
        (paused, [capital("Japan"), recital("walrus"), recital("pepper"), capital("Peru")]),
        (frozen, [recital("violin"), capital("Egypt"), capital("Norway"), recital("marble")]),
    ],
    ids=["paused", "frozen"],
)
async def test_a_decoder_that_stops_past_the_lease_gives_right_answers(
    single, pair, doors, halted, prompts
):
    bodies, right = await cases(single, doors, prompts)
    # The requests are inside the decoder before it stops, so no probe can steer them away.
    async with seats_taken(pair):
        postings = await send_until_they_wait(pair, doors, bodies)
        async with halted(pair):
            # By then each one's blocks are free: its lease is over, or a proxy has aborted it.
            await asyncio.sleep(1.3 * LEASE)
            others = (story(f"{halted.__name__} {n}") for n in range(PREFILLER_BLOCKS // 2))
            await asyncio.gather(*(pair.prefiller.post(ask(other, 1)) for other in others))
    assert await texts_of(postings) == right


async def test_a_decoder_that_is_only_full_needs_one_prefill(single, pair, doors):
    prompts = [capital("Kenya"), recital("tulip"), recital("anchor"), capital("Cuba")]
    bodies, right = await cases(single, doors, prompts)
    prefills, expired = await pair.prefills(), await pair.expired()
    async with seats_taken(pair):
        postings = await send_until_they_wait(pair, doors, bodies)
        done, _ = await asyncio.wait(postings.values(), timeout=1.5 * LEASE)
        assert not done
    assert await texts_of(postings) == right
    assert (await pair.prefills(), await pair.expired()) == (prefills + len(bodies), expired)


async def test_a_reply_that_is_only_long_needs_one_prefill(single, pair, doors):
    def body(limit):
        return ask("The history of tea begins", limit) | {"ignore_eos": True}

    began = time.monotonic()
    await pair.decoder.post(body(32))
    limit = min(2000, round(2 * LEASE * 32 / (time.monotonic() - began)))
    prefills, began = await pair.prefills(), time.monotonic()
    expected = single.posting(body(limit))
    postings = {way: door.posting(body(limit)) for way, door in doors.items()}
    await asyncio.wait(postings.values(), return_when=asyncio.FIRST_COMPLETED)
    assert time.monotonic() - began > LEASE, "this engine is too fast for the test"
    assert await texts_of(postings) == dict.fromkeys(doors, (await expected).texts)
    assert await pair.prefills() == prefills + len(doors)


def enquiry(city):
    """Longer than a block. Only the first block names the city."""
    filler = " ".join(f"Day {day} was quiet." for day in range(22))
    return f"The user asks about {city}. {filler} Remember: the user asks about"


async def test_kv_that_one_front_door_doubted_is_served_by_no_other(pair):
    """A late read leaves Rome's KV in the decoder's cache, under the question about Paris."""
    paris = ask(enquiry("Paris"), 4)
    right = await pair.prefiller.post(paris | {"cache_salt": "shared with nothing"})
    assert "Paris" in right.texts[0]
    assert prompt_length(right) > BLOCK_TOKENS
    flags = ("--kv-lease", LEASE, "--prefill", pair.prefiller.address)
    flags += ("--decode", pair.decoder.address)

    async def ask_a_new_door(door):
        await cluster.wait_until(door)
        return (await Client(cluster.http, door.port).post(paris)).texts

    async def lease_is_over():
        return await pair.expired() > expired

    async with LocalCluster() as cluster:
        first, second = cluster.pd_proxy(*flags), cluster.pd_proxy(*flags)
        for door in (first, second):
            await cluster.wait_until(door)
        expired, late_reads = await pair.expired(), await pair.late_reads()
        try:
            async with seats_taken(pair):
                doubted = Client(cluster.http, first.port).posting(paris)
                await pair.until_decoder_has(waiting=1)
                # A front door that is stopped cannot abort the request before the decoder reads.
                first.process.send_signal(signal.SIGSTOP)
                async with paused(pair):
                    await until(lease_is_over, PATIENCE, longest_delay=0.5)
                    for number in range(PREFILLER_BLOCKS):
                        rome = ask(enquiry("Rome"), 1) | {"cache_salt": str(number)}
                        assert (await pair.prefiller.post(rome)).status == 200
            await pair.until_decoder_has(running=0, waiting=0)
        finally:
            first.process.send_signal(signal.SIGCONT)
        texts = {"the first door": (await doubted).texts}
        texts["the second door"] = await ask_a_new_door(second)
        cluster.services.remove(first)
        first.process.kill()
        first.process.wait()
        again = cluster.pd_proxy(*flags, "--port", first.port)
        texts["the first door, restarted"] = await ask_a_new_door(replace(again, port=first.port))
    assert await pair.late_reads() > late_reads, "the decoder has not read the KV late"
    assert texts == dict.fromkeys(texts, right.texts)
