"""Each event is parsed once, and ordinary tokens pass no filter, whatever the kind of stream."""

import asyncio
import collections

import pytest

from pd_proxy.filters.transfer_params import HideTransferParams
from proxy_core import api
from proxy_core.vllm import readers
from tests.support.replies import DONE, Answer, event
from tests.support.rig import COMPLETIONS

ASK = {"prompt": "hi", "max_tokens": 99, "stream": True}
USAGE = {"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": 21}}


def token(number, index=0, leg="first", **more):
    choice = {"index": index, "text": f"<{number}>", "token_ids": [number]} | more
    return event({"id": leg, "created": 1, "choices": [choice]}).replace(b'": ', b'":')


@pytest.fixture
def parses(monkeypatch):
    """How often each payload of a completion has been given to the JSON parser."""
    counts, reader = collections.Counter(), readers.READERS[api.COMPLETIONS]

    def counting(decode):
        return lambda data: counts.update([bytes(data).strip()]) or decode(data)

    class Decoder:
        decode = counting(reader._decoder.decode)

    class TokenDecoder:
        decode = counting(reader._token_decoder.decode)

    monkeypatch.setattr(reader, "_decoder", Decoder)
    monkeypatch.setattr(reader, "_token_decoder", TokenDecoder)
    monkeypatch.setattr(reader, "_sifts", {mode: reader._new_sift(*mode) for mode in reader._sifts})
    return counts


@pytest.fixture
def filtered(monkeypatch):
    """The events that have come through the filters."""
    seen = []
    monkeypatch.setattr(
        HideTransferParams, "on_events", lambda _, events: seen.extend(events) or events
    )
    return seen


async def start(rig, way):
    decoder = await rig.mock()
    flags = ["--connector", "none", "--eject-time", 0]
    pd = await rig.pd(*flags, *(["--decode", decoder.address] if way == "plain" else []))
    if way == "link":
        await rig.dp("--rank", decoder.address, pd=pd)
        await pd.until_decoders_use("link")
    await pd.until_serving()
    return pd, decoder


async def in_turn(leg, response, events):
    """Send each event once the client has had the one before. Return what the client got."""
    got = b""
    for one in events:
        leg.chunk(one)
        got += await response.content.readuntil(b"\n\n")
    return got


async def begin(rig, pd, decoder, body, opening):
    asking = rig.http.post(pd.url + COMPLETIONS, json=body)
    response = asyncio.ensure_future(asking)
    leg = await decoder.next_request()
    leg.start_stream()
    leg.chunk(opening)
    response = await response
    return leg, response, await response.content.readuntil(b"\n\n")


@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize("fields", [{}, {"return_token_ids": True}, {"n": 2}], ids=str)
async def test_only_the_first_and_last_events_pass_the_filters(rig, way, fields, parses, filtered):
    pd, decoder = await start(rig, way)
    choices = range(fields.get("n", 1))
    opening = token(0, prompt_token_ids=[1, 2])
    leg, response, got = await begin(rig, pd, decoder, ASK | fields, opening)
    tokens = [token(number, index) for number in range(1, 20) for index in reversed(choices)]
    ends = [token(20, index, finish_reason="length") for index in choices]
    got += await in_turn(leg, response, [*tokens, *ends, event(USAGE), DONE])
    leg.end_stream()

    texts = Answer(200, response.headers, got).texts
    assert texts[0] == "".join(f"<{number}>" for number in range(21))
    assert (b'token_ids":[' in got) == bool(fields)
    # Each choice's first and last, the usage, and [DONE].
    assert len(filtered) == 2 * len(choices) + 2
    if way == "plain":
        assert set(parses.values()) == {1}
        assert len(parses.keys() - {b"[DONE]"}) == len([opening, *tokens, *ends, USAGE])


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_a_resumed_stream_takes_the_lane_again_and_can_be_cut_again(rig, way, filtered):
    pd, decoder = await start(rig, way)
    leg, response, got = await begin(rig, pd, decoder, ASK, token(0, prompt_token_ids=[7, 8]))
    for name, first in (("second", 1), ("third", 11)):
        leg.chunk(token(99, finish_reason="abort"))
        leg = await decoder.next_request()
        assert leg.json["prompt"] == [7, 8, *range(first)]
        leg.start_stream()
        opening = token(first, leg=name, prompt_token_ids=leg.json["prompt"])
        rest = (token(number, leg=name) for number in range(first + 1, first + 10))
        got += await in_turn(leg, response, [opening, *rest])
    got += await in_turn(leg, response, [token(21, leg=name, finish_reason="length"), DONE])
    leg.end_stream()

    answer = Answer(200, response.headers, got)
    assert answer.texts == ["".join(f"<{number}>" for number in range(22))]
    assert {one["id"] for one in answer.events[:-1]} == {"first"}
    assert b'token_ids":[' not in got
    # Each leg's first, the last, and [DONE].
    assert len(filtered) == 5
