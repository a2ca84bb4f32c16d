"""The noting of token ids, its fast path included, over any grouping of the same events."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from pd_proxy.resume.transcript import Transcript
from proxy_core.api import CHAT, COMPLETIONS
from proxy_core.vllm.token_ids import IdSplitter, with_ids
from tests.support.replies import Answer, capture, parse_response, unchunk

AWKWARD = ['"token_ids":[1]', '"finish_reason":null,"token_ids":[', "data: x", "]}]}\n\n", "é🙂"]
TOKENS = st.lists(
    st.tuples(st.lists(st.integers(0, 200_000), min_size=1, max_size=9), st.sampled_from(AWKWARD)),
    min_size=1,
    max_size=20,
)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def stream(tokens, with_ids):
    for number, (ids, text) in enumerate(tokens):
        choice = {
            "index": 0,
            "text": text,
            "logprobs": None,
            "finish_reason": None,
            "stop_reason": None,
        }
        choice["prompt_token_ids"] = [7, 8] if with_ids and number == 0 else None
        choice["token_ids"] = ids if with_ids else None
        yield (
            b"data: %b\n\n"
            % json.dumps(
                {"id": "x" * 40, "object": "text_completion", "choices": [choice]},
                separators=(",", ":"),
            ).encode()
        )


def relay(route, groups):
    """What the client is sent, how many writes were too odd for the fast path, and the ids."""
    transcript, sent, slow = Transcript(keeps_ids=False), [], []

    def otherwise(framed):
        slow.append(framed)
        sent.append(chunk(transcript.note(unchunk(framed + chunk(b"")))))

    def on_token(framed, ids):
        assert with_ids(framed, ids) == chunk(group)
        transcript.fast_path_to(sent.append)(framed, ids)

    splitter = IdSplitter(route.token_shape, on_token, otherwise)
    for group in groups:
        splitter.forward_chunk(chunk(group))
    return Answer(200, {}, unchunk(b"".join(sent) + chunk(b""))), len(slow), transcript.rewind()


@settings(max_examples=300)
@given(TOKENS, st.data())
def test_ids_are_all_noted_and_none_is_passed_on(tokens, data):
    groups = [b""]
    for one in stream(tokens, with_ids=True):
        if groups[-1] and data.draw(st.integers(0, 3)) < 3:
            groups.append(b"")
        groups[-1] += one
    answer, _, progress = relay(COMPLETIONS, groups)
    assert answer.events == Answer(200, {}, b"".join(stream(tokens, with_ids=False))).events
    assert (progress.prompt, progress.output) == ([7, 8], [i for ids, _ in tokens for i in ids])


@given(st.binary(max_size=40) | st.sampled_from([text.encode() for text in AWKWARD]), st.booleans())
def test_nonsense_is_never_resumed_from(nonsense, comes_last):
    first, *rest = stream([([1], "a"), ([2], "b"), ([3], "c")], with_ids=True)
    assert relay(COMPLETIONS, [first, *rest])[2].output == [1, 2, 3]
    rest.insert(len(rest) if comes_last else 1, b"data: %b\n\n" % nonsense)
    assert relay(COMPLETIONS, [first, *rest])[2] is None


def test_real_tokens_take_the_fast_path():
    for route, name, slow_ones in ((COMPLETIONS, "completions", 2), (CHAT, "chat", 2)):
        real = parse_response(capture(f"{name}_stream_token_ids")[2]).body.split(b"\n\n")
        unfinished = [one + b"\n\n" for one in real if b'"finish_reason":null' in one]
        _, slow, progress = relay(route, unfinished)
        assert (slow, len(progress.output)) == (slow_ones, 4)
