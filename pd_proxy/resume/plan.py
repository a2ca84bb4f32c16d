"""Working out from which token id a cut stream can go on.

The ids that we have noted run ahead of what the client has seen. A parser swallows delimiters and
hides what may become one, and an engine hides what may become a stop string. So:

1. Ids at the end that showed the client nothing are dropped, and are generated again.
2. If the ids that are kept have more text than the client has, we owe it that text.
3. A new parser takes its state from the ids. That works in reasoning, in content, and after the
   closing delimiter of a tool call. Inside a call it does not, so the rest must be derendered.
4. A grammar starts again at its root, so text that it has constrained cannot be continued.
5. Whatever is in doubt raises `CannotResume`.
"""

import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from pd_proxy.resume import delimiters
from pd_proxy.resume.tokenizer import NoText, NoTokenizer, Tokenizer
from pd_proxy.resume.transcript import Checkpoint
from proxy_core.api.choices import stop_strings
from proxy_core.api.notes import Kind, Note, ids_of
from proxy_core.api.route import Route
from proxy_core.family import EngineFamily
from proxy_core.family.resumes import Grammar
from proxy_core.http.body import RequestBody
from proxy_core.http.decoding import is_whole_json

# This many earlier ids go with those that we ask about, since a tokenizer may drop the space that a
# text starts with.
CONTEXT = 8
BROKEN_CHARACTER = "\ufffd"
_MOST_IDS_IN_A_CHARACTER = 4
_CALL_KINDS = (Kind.CALL_NAME, Kind.ARGUMENTS)


class Original(NamedTuple):
    """The request whose stream has been cut, as its first leg had it."""

    route: Route
    body: RequestBody
    family: EngineFamily


class CannotResume(Exception):
    """The message says why, for the client."""


@dataclass(frozen=True, slots=True)
class Plan:
    """Where a reply goes on."""

    notes: list[Note]  # all that the client has been shown, with the ids that are kept
    state: Kind  # what it was shown last
    owed: str = ""  # text of the kept ids that it has not had
    # Whether that is white space which the parser would drop if a delimiter came next.
    is_owed_unless_delimiter: bool = False
    is_inside_call: bool = False


async def plan_resume(checkpoint: Checkpoint, original: Original, tokenizer: Tokenizer) -> Plan:
    route, request, family = original
    if route.streams_ids:
        return Plan(checkpoint.notes, Kind.NOTHING)
    notes = up_to_last_shown(checkpoint.notes)
    if not notes:
        return Plan([], Kind.NOTHING)
    state, stops, rules = notes[-1].kind, stop_strings(request), family.resumes
    check_grammar(rules.grammar_of(request), state, bool(checkpoint.call_ids))
    # At all times, the engine hides this many characters at the end.
    hides_text = stops and notes[-1].ids and rules.HIDES_TEXT_FOR_STOPS
    lag = max(map(len, stops)) - 1 if hides_text else 0
    try:
        if state in _CALL_KINDS:
            if stops:
                raise CannotResume("it was cut in a tool call, and has stop strings")
            if not any(note.kind is Kind.CALL_NAME for note in notes):
                raise CannotResume("it was cut in a tool call that has no name yet")
            return await _after_call(checkpoint, notes, tokenizer)
        may_hide = route.has_parsers or stops or rules.SHOWS_PART_OF_TOKEN
        if not (may_hide or len(notes[-1].ids or ()) > 1):
            return Plan(notes, state)
        if state is Kind.REASONING or checkpoint.call_ids or _has_delimiters(notes):
            await _check_parser(checkpoint, tokenizer)
        return await _in_text(checkpoint, notes, lag, route.has_parsers, tokenizer)
    except NoTokenizer:
        # Only vLLM is known to hide text unasked.
        is_plain = not route.has_tools(request) and all(note.kind is Kind.CONTENT for note in notes)
        if lag or (route.has_parsers and not is_plain):
            raise CannotResume("the engines have no /detokenize") from None
        return Plan(notes, state)
    except NoText:
        raise CannotResume("no prefiller answered on /detokenize") from None


def up_to_last_shown(notes: list[Note]) -> list[Note]:
    end = len(notes)
    while end and notes[end - 1].kind is Kind.NOTHING:
        end -= 1
    return notes[:end]


async def first_true(low: int, high: int, is_true: Callable[[int], Awaitable[bool]]) -> int:
    """Return the first number from `low` to `high` that `is_true`, as `high` is."""
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if await is_true(middle) else (middle + 1, high)
    return low


def check_grammar(grammar: Grammar, state: Kind, has_calls: bool) -> None:
    is_constrained = {
        Grammar.NOTHING: False,
        Grammar.CALLS: has_calls,
        Grammar.ALL_BUT_REASONING: state is not Kind.REASONING or has_calls,
    }[grammar]
    if is_constrained:
        raise CannotResume("it was cut in text that a grammar constrains")


def _has_delimiters(notes: list[Note]) -> bool:
    return notes[0].kind is not Kind.CONTENT


async def _check_parser(checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
    if (await tokenizer.text(checkpoint.prompt.last(CONTEXT))).endswith(delimiters.HARMONY_TURN):
        raise CannotResume("this model's parser cannot pick up a reply")


async def _after_call(checkpoint: Checkpoint, shown: list[Note], tokenizer: Tokenizer) -> Plan:
    """Go on after the call's closing delimiter if it has come. Otherwise we are inside the call."""
    inside = Plan(shown, shown[-1].kind, is_inside_call=True)
    # The last piece of the arguments can come with the closing delimiter's own id.
    last, silent = shown[-1].ids or [], ids_of(checkpoint.notes[len(shown) :])
    if not is_whole_json(arguments_of_last_call(shown)):
        return inside

    async def is_closed(count: int) -> bool:
        text = await tokenizer.text(last + silent[:count])
        return delimiters.END_OF_CALLS.search(text) is not None

    try:
        if not await is_closed(len(silent)):
            return inside
        count = await first_true(0, len(silent), is_closed)
        after = delimiters.END_OF_CALLS.split(await tokenizer.text(last + silent[:count]))[-1]
    except NoText:
        return inside
    if after.strip():
        return inside
    return Plan([*shown, Note(Kind.NOTHING, "", silent[:count])], shown[-1].kind)


def arguments_of_last_call(notes: list[Note]) -> str:
    start = max(at for at, note in enumerate(notes) if note.kind is Kind.CALL_NAME)
    return "".join(note.text for note in notes[start:])


async def _in_text(
    checkpoint: Checkpoint, notes: list[Note], lag: int, has_parsers: bool, tokenizer: Tokenizer
) -> Plan:
    last, output = notes[-1], ids_of(notes)
    droppable = len(last.ids or ()) + _MOST_IDS_IN_A_CHARACTER * lag
    tail = (checkpoint.prompt.last(CONTEXT) + output)[-(droppable + CONTEXT) :]
    decoded = await _decoded(tail, tokenizer)
    released = decoded[: len(decoded) - lag]
    ends = _ends_of_shown(released, notes, has_parsers)
    if len(ends) > 1:
        # The last event has shown something, so the client's text goes beyond the earlier ids'.
        earlier = await _decoded(tail[: len(tail) - len(last.ids or ())], tokenizer)
        ends = [end for end in ends if end > len(earlier) - lag] if last.ids else ends[:1]
    if len(ends) > 1:
        # Ids that showed nothing may have hidden a delimiter, so we look past them only now.
        ends = _ends_after(released, ends, [one for one in notes if one.kind is not Kind.NOTHING])
    if len(ends) != 1:
        raise CannotResume("its text does not match its token ids")
    [shown_to] = ends

    # Keep as many ids as we can. A stop string that spans the cut then starts in text that we owe.
    for dropped in range(min(droppable, len(output)) + 1):
        text = await tokenizer.text(tail[: len(tail) - dropped])
        if len(text) < shown_to:
            break
        owed = text[shown_to:]
        if not (text.endswith(BROKEN_CHARACTER) or (has_parsers and delimiters.may_occur_in(owed))):
            is_hidden = has_parsers and (shown_to < len(released) or _never_ends_in_space(notes))
            return Plan(_without_last_ids(notes, dropped), last.kind, owed, is_hidden)
    raise CannotResume("the client has only a part of a token's text")


async def _decoded(ids: list[int], tokenizer: Tokenizer) -> str:
    """vLLM hides all of a token that ends inside a character, even a space before that."""
    for count in range(len(ids), 0, -1):
        if not (text := await tokenizer.text(ids[:count])).endswith(BROKEN_CHARACTER):
            return text
    return ""


def _ends_of_shown(released: str, notes: list[Note], has_parsers: bool) -> list[int]:
    """Find where the client's text may end. A parser may hide space and delimiters after it.

    The last event's text can come again in what is hidden, as in `<<`.
    """
    last, ends, limit = notes[-1], [], len(released)
    while (start := released.rfind(last.text, 0, limit)) >= 0:
        hidden = released[(end := start + len(last.text)) :]
        if not hidden or (has_parsers and (hidden.isspace() or delimiters.may_start(hidden))):
            ends.append(end)
        limit = end - 1
    return _ends_after(released, ends, notes) if len(ends) > 1 else ends


def _ends_after(released: str, ends: list[int], notes: list[Note]) -> list[int]:
    """Keep the ends that have the text of the last few notes before them."""
    latest = [*itertools.takewhile(lambda note: note.kind is notes[-1].kind, notes[:-CONTEXT:-1])]
    shown = "".join(note.text for note in reversed(latest))
    return [end for end in ends if released[:end].endswith(shown)]


def _never_ends_in_space(notes: list[Note]) -> bool:
    # A note without ids may be of text that we sent ourselves.
    by_parser = (note for note in notes if note.kind is notes[-1].kind and note.ids)
    return not any(note.text[-1:].isspace() for note in by_parser)


def _without_last_ids(notes: list[Note], count: int) -> list[Note]:
    notes, at = notes[:], len(notes)
    while count:
        at -= 1
        kind, text, ids = notes[at].kind, notes[at].text, notes[at].ids or []
        notes[at] = Note(kind, text, ids[: max(0, len(ids) - count)])
        count = max(0, count - len(ids))
    return notes
