"""Planning a resume where a chat's events have no token ids, and an abort has brought them all.

The ids run ahead of what the client has had, so we look for that text in theirs:

1. Their text must be the client's, but for delimiters and white space, which a parser swallows.
2. We keep the fewest ids that cover the client's text, and owe it the rest of the last one.
3. Tool calls cannot be found in this way, so a stream that has shown one is not aborted.
4. Whatever is in doubt raises `CannotResume`.
"""

import re
from collections.abc import Sequence

from pd_proxy.resume import delimiters
from pd_proxy.resume.plan import BROKEN_CHARACTER, CannotResume, Plan, first_true
from pd_proxy.resume.tokenizer import NoText, Tokenizer
from proxy_core.api.notes import Kind, Note

_MISMATCH = "its text does not match its token ids"
_DELIMITER = r"<[^<>\s]+>|\[/?[A-Z_]+\]|◁[^▷]+▷"
_PIECE = re.compile(rf"(?P<hidable>{_DELIMITER}|\s)|[^\s<\[◁]+|.")
_END_OF_REASONING = re.compile(rf"\s*(?:{delimiters.END_OF_REASONING.pattern})")


def can_be_found(notes: Sequence[Note]) -> bool:
    """Say whether they are reasoning followed by content, either of which may be missing."""
    kinds = [note.kind for note in notes if note.kind is not Kind.NOTHING]
    return kinds == sorted(kinds) and (not kinds or kinds[-1] <= Kind.CONTENT)


async def plan_from_text(notes: list[Note], output: list[int], tokenizer: Tokenizer) -> Plan:
    if not can_be_found(notes):
        raise CannotResume("it was cut in or after a tool call")
    reasoning, content = (
        "".join(note.text for note in notes if note.kind is kind)
        for kind in (Kind.REASONING, Kind.CONTENT)
    )
    if not (reasoning or content):
        return Plan([], Kind.NOTHING)

    async def ids_up_to(position: int) -> int:
        async def reaches(count: int) -> bool:
            return len((await tokenizer.text(output[:count])).rstrip(BROKEN_CHARACTER)) >= position

        return await first_true(0, len(output), reaches)

    try:
        end_of_reasoning, end = _ends(await tokenizer.text(output), reasoning, content)
        count = await ids_up_to(end)
        while (text := await tokenizer.text(output[:count])).endswith(BROKEN_CHARACTER):
            if (count := count + 1) > len(output):
                raise CannotResume("the client has only a part of a token's text")
        reasoned = await ids_up_to(end_of_reasoning) if content else count
    except NoText:
        raise CannotResume("no engine answered on /detokenize") from None
    if delimiters.may_occur_in(owed := text[end:]):
        raise CannotResume("the client has only a part of a token's text")
    kept = [
        Note(Kind.REASONING if reasoning else Kind.NOTHING, reasoning, output[:reasoned]),
        Note(Kind.CONTENT, content, output[reasoned:count]),
    ]
    return Plan(kept, Kind.CONTENT, owed) if content else Plan(kept[:1], Kind.REASONING, owed)


def _ends(text: str, reasoning: str, content: str) -> tuple[int, int]:
    """Return where the reasoning ends in the text, with its delimiter, and where all of it does."""
    end = _end_of(reasoning, text, 0)
    if not content:
        return end, end
    if reasoning:
        if not (closing := _END_OF_REASONING.match(text, end)):
            raise CannotResume(_MISMATCH)
        end = closing.end()
    return end, _end_of(content, text, end)


def _end_of(shown: str, text: str, start: int) -> int:
    # A tokenizer may drop the space that a text starts with.
    at = len(shown) - len(shown.lstrip(" ")) if not start and shown.strip() else 0
    for piece in _PIECE.finditer(text, start) if shown else ():
        said = piece[0][: len(shown) - at]
        if shown.startswith(said, at) and (said == piece[0] or not piece["hidable"] or at):
            if (at := at + len(said)) == len(shown):
                return piece.start() + len(said)
        elif not piece["hidable"]:
            break
    if shown:
        raise CannotResume(_MISMATCH)
    return start
