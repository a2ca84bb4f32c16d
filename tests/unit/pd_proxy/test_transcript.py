"""The notes of a stream are the same by the fast path and by the parser, in any shape."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pd_proxy.resume.transcript import Transcript
from proxy_core.api import CHAT
from proxy_core.api.notes import ids_of
from proxy_core.http.events import unframed
from proxy_core.vllm.readers import READERS
from tests.support.replies import capture, parse_response

READER = READERS[CHAT]
sift_choice, sift_choice_for_ids = READER.sift_for(False, False), READER.sift_for(True, True)
PARSED = Path(__file__).parents[2] / "fixtures" / "parsed"
AWKWARD = ['"token_ids":[1]', '"finish_reason":"stop"', '"delta":{}', "data: x", "]}]}\n\n", "é🙂"]
TEXTS = st.sampled_from(AWKWARD)
DELTAS = st.one_of(
    st.just({}),
    *(st.fixed_dictionaries({key: TEXTS}) for key in ("content", "reasoning", "reasoning_content")),
    TEXTS.map(lambda text: {"tool_calls": [{"index": 0, "function": {"arguments": text}}]}),
)
UNKNOWN = st.dictionaries(st.sampled_from(["metrics", "weights", "x"]), st.none() | TEXTS)
IDS = st.lists(st.integers(0, 200_000), min_size=1, max_size=4)
OPENING = {
    "choices": [{"delta": {"role": "assistant", "tool_calls": [{"index": 0, "id": "a"}]}}],
    "prompt_token_ids": [7, 8],
}


def compact(payload):
    return b"data: %b\n\n" % json.dumps(payload, separators=(",", ":")).encode()


@st.composite
def tokens(draw):
    def shuffled(fields):
        return dict(draw(st.permutations([*(fields | draw(UNKNOWN)).items()])))

    shown = draw(DELTAS.map(lambda one: {"delta": one}) | st.fixed_dictionaries({"text": TEXTS}))
    choice = shuffled(shown | {"index": 0, "finish_reason": None, "token_ids": draw(IDS)})
    return compact(shuffled({"id": "x", "choices": [choice], "usage": None}))


def relay(events, is_fast):
    """What the client is sent, the notes, and how many events went to the parser."""
    transcript, sent, parsed = Transcript(READERS[CHAT], keeps_ids=False), b"", 0
    for event in events:
        if token := is_fast and sift_choice_for_ids(event):
            sent += unframed(token[0])
            transcript.on_notes([token[1]])
            assert not token[0] or READER.with_ids(unframed(token[0]), token[1]) == event
        else:
            shown = transcript.on_events(READER.events(event))
            sent, parsed = sent + b"".join(one.to_bytes() for one in shown), parsed + 1
    if checkpoint := transcript.checkpoint():
        checkpoint = replace(checkpoint, prompt=checkpoint.prompt.last(len(checkpoint.prompt)))
    return sent, checkpoint, parsed


@settings(max_examples=200)
@given(st.lists(tokens(), max_size=6))
def test_any_order_of_fields_takes_the_fast_path_and_gives_the_same(events):
    opening = compact(OPENING).replace(b'"}]}}', b'"}]},"token_ids":[]}')
    sent, checkpoint, parsed = relay([opening, *events], is_fast=True)
    assert (sent, checkpoint) == relay([opening, *events], is_fast=False)[:2]
    assert parsed == 1
    choices = [json.loads(event[5:])["choices"][0] for event in events]
    assert ids_of(checkpoint.notes) == [one for choice in choices for one in choice["token_ids"]]
    got = [json.loads(event[5:])["choices"][0] for event in sent.split(b"\n\n")[1:-1]]
    assert got == [one | {"token_ids": None} for one in choices if one.get("delta") != {}]


@pytest.mark.parametrize(
    "event",
    [
        {"choices": [{"text": "a", "finish_reason": "abort"}]},
        {"choices": [{"text": "a"}], "error": {"message": "no"}},
        {"choices": [{"text": "a"}, {"text": "b"}]},
        {"choices": [{"text": "a"}], "usage": {"prompt_tokens_details": {"cached_tokens": 1}}},
        {"choices": [{"delta": {"tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}}]},
        {"choices": []},
    ],
)
def test_what_needs_a_decision_is_never_ordinary(event):
    assert (sift_choice(compact(event)), sift_choice_for_ids(compact(event))) == (None, None)


@given(st.binary(max_size=40) | st.sampled_from([text.encode() for text in AWKWARD]), st.booleans())
def test_nonsense_is_never_resumed_from(nonsense, comes_last):
    assume(nonsense.strip() != b"[DONE]")
    first = compact({"choices": [{"text": "a", "prompt_token_ids": [7], "token_ids": [1]}]})
    rest = [compact({"choices": [{"text": "b", "token_ids": [one]}]}) for one in (2, 3)]
    assert ids_of(relay([first, *rest], is_fast=True)[1].notes) == [1, 2, 3]
    rest.insert(len(rest) if comes_last else 1, b"data: %b\n\n" % nonsense)
    assert relay([first, *rest], is_fast=True)[1] is None


@pytest.mark.parametrize("name", ["completions", "chat"])
def test_real_tokens_take_the_fast_path(name):
    real = parse_response(capture(f"{name}_stream_token_ids")[2]).body.split(b"\n\n")
    unfinished = [one + b"\n\n" for one in real if b'"finish_reason":null' in one]
    _, checkpoint, parsed = relay(unfinished, is_fast=True)
    assert (parsed, len(ids_of(checkpoint.notes))) == (1, 4)


@pytest.mark.parametrize(("name", "most_parsed"), [("reasoning", 4), ("tool", 5)])
def test_a_real_agents_stream_is_what_it_would_be_without_ids(name, most_parsed):
    def choices(stream):
        events = [json.loads(one[5:]) for one in stream.split(b"\n\n") if b"{" in one]
        deltas = [choice["delta"] for event in events for choice in event["choices"]]
        for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
            call.pop("id", None)
        return deltas

    asked, unasked = ((PARSED / f"chat_{name}{ids}.sse").read_bytes() for ids in ("_ids", ""))
    sent, _, parsed = relay([one + b"\n\n" for one in asked.split(b"\n\n")[:-1]], is_fast=True)
    assert choices(sent) == choices(unasked)
    assert parsed <= most_parsed
