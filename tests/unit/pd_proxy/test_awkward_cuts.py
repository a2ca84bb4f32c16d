"""Cuts at which a parser's habits could mislead a resume. A token's id stands for its text."""

import json

import pytest

from pd_proxy.filters.call_buffer import CallBuffer
from pd_proxy.resume.opening import owed_text, without_unshown_call
from pd_proxy.resume.plan import CannotResume, Original, Plan, plan_resume
from pd_proxy.resume.reasoning import ReasoningCount
from pd_proxy.resume.tokenizer import NoTokenizer
from pd_proxy.resume.transcript import Checkpoint, Transcript
from proxy_core.api import CHAT
from proxy_core.api.notes import Kind, Note, ids_of
from proxy_core.http.body import RequestBody
from proxy_core.vllm.family import VLLM
from tests.support.replies import event

TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}]}


class Joiner:
    async def text(self, ids):
        return "".join(ids)


class ByteJoiner:
    async def text(self, ids):
        pieces = (one if isinstance(one, bytes) else one.encode() for one in ids)
        return b"".join(pieces).decode(errors="replace")


class ChatPrompt:
    def last(self, count):
        return ["assistant", "\n"]


class NoRoute:
    async def text(self, ids):
        raise NoTokenizer


def through(one_filter, events):
    shown = one_filter.on_events(VLLM.readers[CHAT].events(events))
    return b"".join(one.to_bytes() for one in shown)


def content(*events):
    return [Note(Kind.CONTENT, shown, list(ids)) for shown, *ids in events]


async def plan(notes, fields=TOOLS, tokenizer=Joiner()):  # noqa: B008
    checkpoint = Checkpoint({}, ChatPrompt(), notes, [], False, False)
    return await plan_resume(
        checkpoint, Original(CHAT, RequestBody(json.dumps(fields).encode()), VLLM), tokenizer
    )


async def test_a_character_that_is_hidden_is_not_taken_for_the_one_that_was_shown():
    with pytest.raises(CannotResume, match="part of a token"):
        await plan(content(("x = 1", "x = 1"), ("<", "<<")))


async def test_an_opening_delimiter_in_the_last_event_is_never_kept():
    last = ("\n", "\n", "<tool_call>", "\n")
    made = await plan(content(("Sure.", "Sure."), last))
    assert (ids_of(made.notes), made.owed) == (["Sure.", "\n"], "")
    # With no earlier text, we cannot tell which of the two line breaks was shown.
    with pytest.raises(CannotResume):
        await plan(content(last))


async def test_without_a_tokenizer_only_plain_text_is_resumed():
    notes = content((".", ".", "<tool_call>"))
    with pytest.raises(CannotResume, match="/detokenize"):
        await plan(notes, tokenizer=NoRoute())
    assert (await plan(notes, {}, NoRoute())).notes == notes


async def test_a_bracket_that_can_be_no_delimiter_is_owed_like_any_text():
    notes = content(("a", "a", "bc"), ("bc", " ["), (" ", "i"))
    assert (await plan(notes, {"stop": ["END"]})).owed == "[i"


async def test_a_space_before_half_a_character_is_hidden_with_it():
    made = await plan(content(("ab", "abcd", b" \xe6")), {"stop": ["END"]}, ByteJoiner())
    assert (ids_of(made.notes), made.owed) == (["abcd"], "cd")


async def test_an_event_that_completes_a_character_has_shown_something_new():
    notes = [*content(("a <b>", "a <b> cd")), Note(Kind.NOTHING, "", [b"\xc3"])]
    notes += content((" ", b"\xa9"))
    assert (await plan(notes, {"stop": ["STOP"]}, ByteJoiner())).owed == "cdé"


async def test_a_space_is_placed_by_the_text_before_ids_that_showed_nothing():
    # An earlier resume sent the first space, so the client was ahead of what the engine released.
    notes = [*content(("a, ", "a,", " ")), Note(Kind.NOTHING, "", [" "]), *content((" ", "bc"))]
    assert (await plan(notes, {"stop": ["END"]})).owed == "bc"


def test_prose_does_not_become_a_call_because_a_new_parser_starts_at_it():
    cut_in_text = Plan(content(("Write:\n", "Write:\n")), Kind.CONTENT)
    with pytest.raises(CannotResume, match="did not pick up"):
        owed_text(cut_in_text, Note(Kind.CALL_NAME, "", []), "[delete()]", is_at_once=False)


@pytest.mark.parametrize(
    "swallowed", ["</think>Yes", '<tool_call>{"name": "f"}</tool_call>', "Yes <tool_call>"]
)
def test_a_token_limit_excuses_only_the_start_of_a_call(swallowed):
    cut_in_text = Plan(content(("Sure.", "Sure.")), Kind.CONTENT)
    assert owed_text(cut_in_text, None, without_unshown_call('\n<tool_call>{"na'), False) == ""
    with pytest.raises(CannotResume, match="did not pick up"):
        owed_text(cut_in_text, None, without_unshown_call(swallowed), False)


async def test_reasoning_that_quotes_a_delimiter_is_counted_to_its_real_end():
    words = ["Close", " with", " </thinking>", " then", " go"]
    notes = [Note(Kind.NOTHING, "", ["<think>"]), *(Note(Kind.REASONING, w, [w]) for w in words)]
    notes += [Note(Kind.NOTHING, "", ["</think>"]), *content(("Hi", "Hi"))]
    assert await ReasoningCount(notes, [], Joiner()).count() == len(words)


def test_a_strange_event_inside_a_buffered_call_loses_none_of_it():
    def arguments(text, reason=None):
        delta = {"tool_calls": [{"index": 0, "function": {"arguments": text}}]}
        return event({"choices": [{"delta": delta, "finish_reason": reason}]})

    events = [arguments('{"a"'), event({"choices": []}), arguments(":1}", "tool_calls")]
    buffer = CallBuffer(2**30)
    assert [through(buffer, one) for one in events] == [b"", b"", b"".join(events)]


@pytest.mark.parametrize("ending", [b"\n\n", b"\r\n\r\n", b"\r\r"])
def test_an_event_of_ids_alone_is_dropped_without_its_neighbour(ending):
    shown, silent = (
        event({"choices": [{"delta": delta, "token_ids": [1]}]}).strip() + ending
        for delta in ({"content": "Hello"}, {})
    )
    noted = through(Transcript(VLLM.readers[CHAT], keeps_ids=False), shown + silent)
    assert (noted.count(b"data:"), b"Hello" in noted, noted.endswith(ending)) == (1, True, True)
