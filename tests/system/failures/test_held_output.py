"""A stream whose parser hides its output is not stalled, as long as its rank steps."""

import itertools

import pytest

from tests.support.clock import advance
from tests.support.replies import END, capture, event, parse_response, question
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES

pytestmark = pytest.mark.usefixtures("skipping_clock")

DEADLINE = 1.5
FLAGS = ("--stall-timeout", DEADLINE, "--first-token-timeout", DEADLINE, "--max-attempts", 1)
TOOLS = {"tools": [{"type": "function", "name": "f"}]}
TOKEN = event({"choices": [{"index": 0, "text": "t", "delta": {"content": "t"}}]})


class Stepping(dict):
    """An engine's pages. Each reading of its metrics shows more tokens, until it is frozen."""

    def __init__(self):
        self._tokens = itertools.count()

    def freeze(self):
        self._tokens = itertools.repeat(next(self._tokens))

    def get(self, target):
        if target == "/metrics":
            self[target] = b'\nvllm:generation_tokens_total{engine="0"} %d\n' % next(self._tokens)
        return super().get(target)


@pytest.fixture
def decoder(decoders):
    decoders[0].answer, decoders[0].pages = None, Stepping()
    return decoders[0]


def halves(path):
    if path not in (MESSAGES, RESPONSES):
        return TOKEN, END
    whole = parse_response(capture(f"{path.removeprefix('/v1/')}_stream")[2]).body
    middle = whole.index(b"event:", whole.index(b"delta\n"))
    return whole[:middle], whole[middle:]


async def open_stream(pd, decoder, path=CHAT, fields=TOOLS, first=TOKEN):
    posting = pd.posting(question(path, "hi", stream=True) | fields, path)
    request = await decoder.next_request()
    request.start_stream()
    request.chunk(first or b": nothing yet\n\n")
    return posting, request


async def outlast_the_deadline(*postings):
    await advance(2 * DEADLINE)
    assert not any(one.done() for one in postings)


@pytest.mark.parametrize("way", ["plain", "http", "link"])
async def test_every_route_may_be_hidden_before_and_after_its_first_output(start, decoder, way):
    pd = await start(*FLAGS, way=way, only_one=True)
    streams = {}
    for path, has_begun in itertools.product(ROUTES, (True, False)):
        first, rest = halves(path) if has_begun else (b"", b"".join(halves(path)))
        posting, request = await open_stream(pd, decoder, path, first=first)
        streams[posting] = request, rest
    for fields in ({"include_reasoning": False}, {"reasoning_effort": "none"}):
        posting, request = await open_stream(pd, decoder, fields=fields)
        streams[posting] = request, END
    await outlast_the_deadline(*streams)
    for posting, (request, rest) in streams.items():
        request.end_stream(rest)
        answer = await posting
        assert (answer.status, b"request id" in answer.body) == (200, False)


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_a_rank_that_freezes_is_caught_a_deadline_later(start, decoder, way):
    posting, _ = await open_stream(await start(*FLAGS, way=way, only_one=True), decoder)
    await outlast_the_deadline(posting)
    decoder.pages.freeze()
    assert "sent no further token in 1.5 s" in (await posting).events[-1]["error"]["message"]


@pytest.mark.parametrize("lack", ["steps", "metrics", "tools"])
async def test_the_deadline_stands_without(start, decoder, lack):
    if lack == "steps":
        decoder.pages.freeze()
    elif lack != "tools":
        decoder.pages = {}
    pd = await start(*FLAGS, only_one=True)
    fields = {"tools": []} if lack == "tools" else TOOLS
    posting, _ = await open_stream(pd, decoder, fields=fields, first=b"")
    answer = await posting
    assert (answer.status, "sent no token in 1.5 s" in answer.error) == (504, True)


async def test_without_metrics_another_stream_shows_the_steps(start, decoder):
    decoder.pages = {}
    pd = await start(*FLAGS, only_one=True)
    hidden, request = await open_stream(pd, decoder)
    flowing, other = await open_stream(pd, decoder, COMPLETIONS, {})
    for _ in range(40):
        other.chunk(TOKEN)
        await advance(DEADLINE / 20)
    for posting, leg in ((hidden, request), (flowing, other)):
        leg.end_stream(END)
        assert (await posting).events[-1] == "[DONE]"


async def test_the_reply_timeout_ends_the_wait_and_blames_no_one(start, decoders):
    for decoder in decoders:
        decoder.answer, decoder.pages = lambda request: request.start_stream(), Stepping()
    pd = await start(*FLAGS[:4], "--reply-timeout", 3)
    answer = await pd.post(question(CHAT, "hi", stream=True) | TOOLS, CHAT)
    assert (answer.status, "--reply-timeout" in answer.error) == (504, True)
    assert {member["state"] for member in (await pd.status())["members"]} == {"up"}
    assert sum(len(decoder.requests) for decoder in decoders) == 1
