"""As SGLang, the benchmarks' engine must cost a proxy all that a real one does."""

import asyncio
import json
import random
import re
from pathlib import Path

import pytest

from benchmarks.relay import sglang_events
from benchmarks.relay.bodies import BODY, Body
from benchmarks.relay.client import Fetcher
from benchmarks.relay.events import reply_ids
from benchmarks.relay.requests import User
from benchmarks.relay.shapes import SHAPES, Tag, only_text
from benchmarks.relay.subjects import Stage
from lockstep_cli.local_cluster import LocalCluster

CAPTURES = Path(__file__).parents[2] / "fixtures" / "sglang"
LAST_IDS = {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}


def payloads(stream):
    return [json.loads(one) for one in re.findall(rb"data: (\{.*)", stream)]


def outlines(stream):
    """Return the keys of each kind of event, in their order."""
    return list(
        dict.fromkeys(tuple(re.findall(rb'"(\w+)":', one)) for one in stream.split(b"data:")[1:])
    )


@pytest.mark.parametrize(
    ("capture", "write"),
    [
        (
            "chat_stream_sglext_ids",
            lambda asked: sglang_events.chat(asked, only_text, Body(**LAST_IDS)),
        ),
        ("completion_stream_ids", sglang_events.completions),
        ("messages_stream", sglang_events.messages),
    ],
)
def test_its_events_have_the_fields_of_a_capture(capture, write):
    request = (CAPTURES / f"{capture}.request.http").read_bytes().partition(b"\r\n\r\n")[2]
    asked = BODY.decode(request).asked(b"id", None)
    ours = b"".join(event for step in write(asked) for event in step)
    assert outlines(ours) == outlines((CAPTURES / f"{capture}.response.http").read_bytes())


async def test_a_decoder_waits_for_its_prefiller_and_ends_with_all_the_ids():
    request = User(SHAPES["chat"], 4000, random.Random(0), bootstrap_room=7, **LAST_IDS).ask(10)
    async with LocalCluster() as cluster:
        stage = (await Stage.start(cluster, step_time=0.001)).sglang
        decoder = await Fetcher.connect(stage.no_proxy.port, None)
        decode = asyncio.create_task(decoder.fetch(request))
        assert not (await asyncio.wait([decode], timeout=0.2))[0]
        url = f"http://{stage.prefillers[0]}{request.path}"
        async with cluster.http.post(url, data=request.body) as prefill:
            assert prefill.status == 200
        reply = await decode
        decoder.close()
    ids = payloads(reply)[-1]["sglext"]
    assert ids["output_ids"] == [reply_ids(Tag.last_in(request.body).seed, 10)]
    assert len(ids["input_ids"]) > 900
    assert not request.is_answered_by(reply)  # a proxy must take that event out
