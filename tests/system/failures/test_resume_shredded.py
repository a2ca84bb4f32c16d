"""Any split of a stream's bytes, and a cut at any byte, gives the uncut reply or an error."""

import asyncio
import itertools
import random

import pytest

from engine_sim.oracle import right_reply
from proxy_core.http.events import framed
from tests.support.chats import Seen
from tests.support.rig import CHAT, Client
from tests.system.simulator.agents import THINKS, TOOLS, chat

KINDS = [THINKS, THINKS | TOOLS, TOOLS, THINKS | {"stop": [" the "]}]
USAGE = {"stream_options": {"include_usage": True}, "return_token_ids": None}


def pieces(data, rng):
    """Some end where an event does, so that the fast path and the slow one take turns."""
    ends = itertools.accumulate(len(event) + 2 for event in data.split(b"\n\n"))
    cuts = {end for end in ends if end < len(data) and rng.random() < 0.7}
    cuts |= {0, len(data), *rng.choices(range(len(data) + 1), k=rng.choice([0, 3, 30]))}
    return [data[start:end] for start, end in itertools.pairwise(sorted(cuts))]


@pytest.mark.parametrize("flags", [[], ["--hold-tool-calls"]], ids=["derender", "hold"])
@pytest.mark.parametrize("way", ["plain", "link"])
async def test_the_reply_is_the_uncut_one(rig, way, flags):
    config = {"parser": "trimming", "version": "0.32", "scale_out": not flags}
    prefiller, decoder = await rig.sim("prefill", **config), await rig.sim("decode", **config)
    engine, rng, tasks = Client(rig.http, decoder.port), random.Random(way), []
    cuts_left = 0

    async def shred(request):
        nonlocal cuts_left
        stream = (await engine.post(request.json, request.target)).body
        request.start_stream()
        wire = b"".join(map(framed, pieces(stream, rng)))
        if is_cut := cuts_left > 0:
            cuts_left, wire = cuts_left - 1, wire[: rng.randrange(len(wire))]
        for piece in wire.splitlines(keepends=True):
            if request.writer.is_closing():
                return
            request.writer.write(piece)
            if piece == b"\r\n" or rng.random() < 0.05:
                await asyncio.sleep(0)
        (request.writer.close if is_cut or request.writer.is_closing() else request.end_stream)()

    shredder = await rig.mock(lambda request: tasks.append(asyncio.create_task(shred(request))))
    flags = [*flags, "--prefill", prefiller.address, "--eject-time", 0]
    pd = await rig.pd(*flags, *(["--decode", shredder.address] if way == "plain" else []))
    if way == "link":
        await rig.dp("--rank", shredder.address, pd=pd)
        await pd.until_decoders_use("link")
    await pd.until_serving()

    for number in range(16):
        body, cuts_left = chat(f"q{number}", **KINDS[number % len(KINDS)]) | USAGE, 2
        seen = Seen(await pd.post(body, CHAT))
        seen.check(right_reply(CHAT, body, decoder.config))
        assert not seen.error
    await asyncio.gather(*tasks)
    assert (await pd.status())["recovery"]["resumes"] > 16
