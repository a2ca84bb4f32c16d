"""What must hold for any bytes that a peer sends. Each target raises if it does not."""

import contextlib
import json

from pd_proxy.request.validation import ReplyValidator, StreamValidator
from pd_proxy.resume.call_buffer import CallBuffer
from pd_proxy.resume.transcript import Transcript
from proxy_core.api import CHAT, MESSAGES, RESPONSES
from proxy_core.api.events import find_error, has_output
from proxy_core.http.body import RequestBody
from proxy_core.http.events import each_event, unframed
from proxy_core.link import records
from proxy_core.relay.framer import EventFramer
from proxy_core.vllm.sifting import sift_choice, sift_choice_for_ids
from proxy_core.vllm.token_ids import split_prompt_ids, with_ids
from registry import messages
from tests.fuzz.server import connections, request_heads

_OPENING = b'data: {"choices":[{"delta":{"role":"a"}}],"prompt_token_ids":[1]}\n\n'


def events(data):
    """However a stream is split, it is framed without loss, and reading it raises nothing."""
    size, stream, batches = 1 + sum(data[:1]), data[1:], []
    framer = EventFramer(batches.append, lambda size: None)
    for start in range(0, len(stream), size):
        framer.feed(stream[start : start + size])
    assert b"".join(batches) + framer.partial == stream
    framer.finish()
    validators = [
        StreamValidator(ReplyValidator(route, RequestBody(b"{}"), size % 2), "peer")
        for route in (CHAT, MESSAGES, RESPONSES)
    ]
    transcript, hold = Transcript(keeps_ids=False), CallBuffer()
    for batch in batches:
        split_prompt_ids(batch), find_error(batch), has_output(batch)
        RESPONSES.start_of_claim(batch), RESPONSES.sift(batch), MESSAGES.sift(batch)
        for validator in validators:
            validator.find(batch)
        transcript.note(hold.pass_on(batch))
    transcript.checkpoint()


def token_ids(data):
    """What takes the fast path is one event, and only its ids change."""
    event = b"data: %b\n\n" % data
    if plain := sift_choice(event):
        assert unframed(plain[0]) == event
    if not (token := sift_choice_for_ids(event)):
        return
    sent, transcript = unframed(token[0]), Transcript(keeps_ids=False)
    transcript.note(_OPENING)
    transcript.add_notes([token[1]])
    transcript.checkpoint()
    with_ids(sent, token[1])
    assert len(list(each_event(sent))) <= 1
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
