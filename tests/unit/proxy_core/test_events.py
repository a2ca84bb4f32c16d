import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy_core.api import CHAT
from proxy_core.api.events import Ending
from proxy_core.relay.framer import EventFramer
from proxy_core.vllm.readers import READERS


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=8)),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.data(),
)
def test_each_event_is_passed_on_whole_with_its_last_byte(payloads, newline, data):
    events = [f"data: {payload}{newline * 2}".encode() for payload in [*payloads, "[DONE]"]]
    stream = b"".join(events)
    ends = [0, *itertools.accumulate(map(len, events))]
    cuts = sorted({0, len(stream), *data.draw(st.lists(st.integers(0, len(stream))))})
    passed, framer = b"", EventFramer(READERS[CHAT])
    for start, stop in itertools.pairwise(cuts):
        passed += b"".join(event.raw for event in framer.feed(stream[start:stop]))
        assert passed == stream[: max(end for end in ends if end <= stop)]
    assert (framer.finish(), framer.ending) == ([], Ending.DONE)


@pytest.mark.parametrize(
    ("stream", "ended"),
    [
        (b"data: {}\n\ndata: [DONE]\n\n", Ending.DONE),
        (b"data: {}\n\ndata:[DONE]", Ending.DONE),
        (b'data: {"error": {"message": "x"}}\n\n', Ending.ERROR),
        (b'data: {"error": {"message": "x"}}\n\ndata: [DONE]', Ending.ERROR),
        (b"event: message_stop\ndata: {}\n\n", Ending.DONE),
        (b"event: response.incomplete\r\ndata: {}\r\n\r\n", Ending.DONE),
        (b"event: response.failed\ndata: {}\n\n", Ending.ERROR),
        (b"event: error\ndata: {}\n\n", Ending.ERROR),
        (b'data: "event: message_stop\n\n', None),
        (b"data: {}\n\n", None),
        (b'data: {"text": "data: [DONE]"}\n\n', None),
        (b"data: {}\n\ndata: [DO", None),
        (b'data: {}\n\ndata: {"error": {"message": "x"}', None),
    ],
)
def test_an_end_is_told_from_a_cut(stream, ended):
    framer = EventFramer(READERS[CHAT])
    passed = [event.raw for event in framer.feed(stream) + framer.finish()]
    assert framer.ending == ended
    assert b"".join(passed) == (stream if ended else stream[: stream.rindex(b"\n\n") + 2])
