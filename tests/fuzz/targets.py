"""What must hold for any bytes that a peer sends. Each target raises if it does not."""

import contextlib
import json

from pd_proxy.admission.claim import Claim
from pd_proxy.discovery.questions import own_exchange
from pd_proxy.filters.base import filtered
from pd_proxy.filters.call_buffer import CallBuffer
from pd_proxy.filters.transfer_params import HideTransferParams
from pd_proxy.request.context import RequestContext
from pd_proxy.request.validation import StreamValidator
from pd_proxy.resume.transcript import Transcript
from proxy_core.api import CHAT, MESSAGES, RESPONSES
from proxy_core.errors import ProxyError
from proxy_core.http.events import payloads, unframed
from proxy_core.link import records
from proxy_core.relay.framer import EventFramer
from proxy_core.relay.outlet import Outlet
from proxy_core.vllm.readers import READERS
from registry import messages
from tests.fuzz.server import connections, request_heads

_OPENING = b'data: {"choices":[{"delta":{"role":"a"}}],"prompt_token_ids":[1]}\n\n'


def events(data):
    """However a stream is split, it is framed without loss, and reading it raises nothing."""
    size, stream = 1 + sum(data[:1]), data[1:]
    for route in (CHAT, MESSAGES, RESPONSES):
        reader, framer, read = READERS[route], EventFramer(READERS[route]), []
        for start in range(0, len(stream), size):
            read += framer.feed(stream[start : start + size])
        read += framer.finish()
        assert b"".join(event.to_bytes() for event in read) + framer.partial == stream
        exchange = own_exchange(route, "", {"n": 1 + size % 2})
        validator = StreamValidator(RequestContext(exchange, Outlet(None), Claim(since=0)), "peer")
        for event in read:
            reader.sift_for(True, True)(event.raw), validator.follow(event), event.usage
        transcript = Transcript(READERS[CHAT], keeps_ids=False)
        filters = [CallBuffer(2**30), transcript, HideTransferParams()]
        with contextlib.suppress(ProxyError):
            for event in filtered(filters, read):
                event.to_bytes()
        transcript.checkpoint()


def token_ids(data):
    """What takes the fast path is one event, and only its ids change."""
    event, reader = b"data: %b\n\n" % data, READERS[CHAT]
    for sift in (reader.sift_for(False, False), reader.sift_for(True, False)):
        if plain := sift(event):
            assert unframed(plain[0]) == event
    if not (token := reader.sift_for(True, True)(event)):
        return
    sent, transcript = unframed(token[0]), Transcript(READERS[CHAT], keeps_ids=False)
    transcript.on_events(reader.events(_OPENING))
    transcript.on_notes([token[1]])
    transcript.checkpoint()
    reader.with_ids(sent, token[1])
    assert len(payloads(sent)) <= 1
    with contextlib.suppress(UnicodeError):
        [before] = json.loads(data)["choices"]
        if sent:
            [after] = json.loads(sent[5:])["choices"]
            assert after.pop("token_ids", None) is None
            assert after == {key: value for key, value in before.items() if key != "token_ids"}
        else:
            assert before["delta"] == {}


def link_records(data):
    """A message is refused with ValueError, or else reads the same when it is written again."""
    try:
        batch = records.decode([data])
    except ValueError:
        return
    assert records.decode([records.encode(batch)]) == batch


def registrations(data):
    """A message is refused with BadMessage, or else reads the same when it is written again."""
    with contextlib.suppress(messages.BadMessage):
        messages.decode_step([data])
    try:
        message = messages.decode_registration([data])
    except messages.BadMessage:
        return
    assert messages.decode_registration([messages.encode(message)]) == message


TARGETS = {
    target.__name__: target
    for target in (events, token_ids, link_records, registrations, request_heads, connections)
}
