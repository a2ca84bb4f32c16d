"""The HTTP parsing that we wrote, its shortcut included, over any cut of the same bytes."""

import itertools
from unittest.mock import Mock

from hypothesis import given, settings
from hypothesis import strategies as st

from proxy_core.api import CHAT
from proxy_core.api.events import Ending
from proxy_core.http.messages import Call
from proxy_core.relay.connection import Connection, HttpLeg
from proxy_core.relay.framer import EventFramer
from proxy_core.vllm.readers import READERS
from tests.support.replies import DONE, event, unchunk

HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
TOKEN = event({"choices": [{"text": "é"}]})


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def relay(reads):
    """What the client is sent, how many chunks took the shortcut, and how the stream ended."""
    sent, forwarded, reusable = [], [], []
    framer = EventFramer(READERS[CHAT])
    leg, connection = HttpLeg("engine"), Connection("engine:1", reusable.append)
    connection.connection_made(Mock(is_closing=bool, get_write_buffer_size=int))
    connection.send(Call(b"/", [], []), leg)

    def take(one):
        if token := READERS[CHAT].sift_for(False, False)(one):
            sent.append(token[0])
            forwarded.append(1)
        return bool(token)

    leg.push = lambda data: sent.extend(chunk(event.raw) for event in framer.feed(data))
    leg.set_lane(Mock(take=take, collect=int))
    for data in reads:
        connection.data_received(data)
    assert reusable == [connection]
    return unchunk(b"".join(sent) + chunk(b"")), len(forwarded), framer.ending


def test_tokens_that_come_one_by_one_take_the_shortcut():
    reads = [HEAD, *[chunk(TOKEN)] * 5, chunk(DONE), chunk(b"")]
    assert relay(reads) == (TOKEN * 5 + DONE, 4, Ending.DONE)


# Halves of events, and text that looks like chunk framing.
PIECES = st.sampled_from([TOKEN, TOKEN, TOKEN, TOKEN[:9], TOKEN[9:], b"\r\n", chunk(TOKEN)])


@settings(max_examples=500)
@given(st.lists(st.lists(PIECES, min_size=1, max_size=3), max_size=8), st.data())
def test_the_client_gets_the_same_body_however_it_was_chunked_and_read(chunks, data):
    chunks = [*chunks, [b"\n\n", DONE]]
    segments = [HEAD]
    for pieces in chunks:
        segments += [b"%x\r\n" % sum(map(len, pieces)), *pieces, b"\r\n"]
    wire = b"".join(segments) + chunk(b"")
    chunk_ends = itertools.accumulate((len(chunk(b"".join(p))) for p in chunks), initial=len(HEAD))
    cuts = {0, len(wire)} | {end for end in chunk_ends if data.draw(st.integers(0, 3)) < 3}
    cuts |= data.draw(st.sets(st.sampled_from(list(itertools.accumulate(map(len, segments))))))
    cuts |= data.draw(st.sets(st.integers(0, len(wire)), max_size=2))
    body, _, ending = relay(wire[start:stop] for start, stop in itertools.pairwise(sorted(cuts)))
    assert (body, ending) == (b"".join(itertools.chain(*chunks)), Ending.DONE)
