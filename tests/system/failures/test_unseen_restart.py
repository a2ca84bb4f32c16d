"""Messages and responses have no token ids, so they are started again, but only before output."""

import pytest

from tests.support.replies import capture, parse_response

NAMES = pytest.mark.parametrize("name", ["messages_stream", "responses_stream"])


def around_first_output(raw):
    whole = parse_response(raw).body
    first_delta = whole.rindex(b"event:", 0, whole.index(b"delta\n"))
    return whole[:first_delta], whole


@NAMES
@pytest.mark.parametrize("way", ["plain", "http", "link"])
async def test_a_block_that_has_only_been_opened_is_not_output(start, decoders, way, name):
    route, body, raw = capture(name)
    opening, whole = around_first_output(raw)
    assert b"content_block_start" in opening or b"content_part.added" in opening
    replies = [opening, whole]
    for decoder in decoders:
        decoder.answer = lambda r: (r.start_stream(), r.end_stream(replies.pop(0)))
    answer = await (await start(way=way)).post(body, route)
    assert (answer.texts, replies) == (parse_response(raw).texts, [])
    assert answer.body.count(b"event:") == whole.count(b"event:")


async def test_a_response_that_a_shutdown_completes_before_output_starts_again(start, decoders):
    route, body, raw = capture("responses_stream")
    opening, whole = around_first_output(raw)
    completed = whole[whole.rindex(b"event:") :].replace(b'"incomplete"', b'"completed"')

    def shut_down(request):
        for decoder in decoders:
            if request in decoder.requests:
                decoder.health = 503
            decoder.answer = lambda r: r.writer.write(raw)
        request.start_stream()
        request.end_stream(opening + completed)

    for decoder in decoders:
        decoder.answer = shut_down
    assert (await (await start()).post(body, route)).texts == parse_response(raw).texts
