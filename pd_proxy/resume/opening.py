"""Checking how a resumed leg starts, before the client gets any of it.

The new engine has not seen the client's stream. Its parser may be in another state than the old one
was, and it cannot notice a stop string that begins before the cut.
"""

from typing import NamedTuple

from pd_proxy.resume import delimiters
from pd_proxy.resume.plan import BROKEN_CHARACTER, CannotResume, Plan
from proxy_core.api.notes import Kind, Note

_NAMES = {Kind.REASONING: "reasoning", Kind.CONTENT: "content"}


class StopMatch(NamedTuple):
    """A stop string that spans the cut."""

    stop: str
    start: int  # in the text before the cut


def spanning_stop(before: str, after: str, stops: list[str]) -> StopMatch | None:
    """As in vLLM, the stop string that ends first wins."""
    text, found = before + after, []
    for stop in stops:
        if (start := text.find(stop, max(0, len(before) - len(stop) + 1))) >= 0:
            found.append((start + len(stop), start, stop))
    _, start, stop = min(found, key=lambda match: match[0], default=(0, len(before), ""))
    return StopMatch(stop, start) if start < len(before) else None


def owed_text(plan: Plan, first: Note | None, text: str | None, is_at_once: bool) -> str:
    """Return what the client must get before the new leg's output. Raises CannotResume.

    `first` is the first thing that the leg shows, if any. `text` is that of all its ids up to
    there, if a tokenizer could tell. `is_at_once` is whether no id came before that showed nothing.
    """
    if plan.state is Kind.NOTHING:
        return ""
    # Where the ids have no text to compare, as with a part of a character, only the events tell.
    if text is None or not (text.strip(BROKEN_CHARACTER) or first is None):
        is_unbroken = is_at_once
    else:
        is_unbroken = first is not None and _starts_with(text, first)
        if not (is_unbroken or _hides_only_delimiters(text, first)):
            raise CannotResume("the next decoder's parser did not pick up where the last one was")
    if first and not _may_follow(plan.state, first.kind, is_unbroken):
        was, now = (_NAMES.get(kind, "a tool call") for kind in (plan.state, first.kind))
        raise CannotResume(f"it was cut in {was}, and the next decoder reads the rest as {now}")
    if first is None or first.kind is not plan.state:
        has_ended_at_delimiter = first is not None or plan.state is Kind.REASONING
        return (
            plan.owed.rstrip()
            if plan.is_owed_unless_delimiter and has_ended_at_delimiter
            else plan.owed
        )
    # A parser that takes this for the start of a reply may drop the white space before it.
    return plan.owed + (_lost_space(text, first.text) if text and is_unbroken else "")


def without_unshown_call(text: str) -> str:
    """For a leg that reached its token limit and showed nothing, as it does in a call's start."""
    start = delimiters.START_OF_CALLS.search(text)
    return text[: start.end()] if start and not delimiters.END_OF_CALLS.search(text) else text


def _starts_with(text: str, first: Note) -> bool:
    if first.kind not in _NAMES:
        return False
    shown = first.text.lstrip()
    return text.lstrip().startswith(shown) if shown else text.startswith(first.text)


def _hides_only_delimiters(text: str, first: Note | None) -> bool:
    """A parser that swallows ordinary text is not in the state that we think it is."""
    without_delimiters = delimiters.WHOLE.sub("", text).rstrip(BROKEN_CHARACTER).strip()
    if first is None:
        return not without_delimiters
    # The start of a call is swallowed up to its name, so only its delimiter can be checked.
    if first.kind not in _NAMES:
        return delimiters.WHOLE.match(text) is not None
    shown = delimiters.WHOLE.sub("", first.text).strip()
    return delimiters.may_start(text) and without_delimiters.startswith(shown)


def _may_follow(old: Kind, new: Kind, is_unbroken: bool) -> bool:
    """A hidden id, such as a closing delimiter, can take the reply on, but never back."""
    if old not in _NAMES:
        return new in (Kind.CONTENT, Kind.CALL_NAME)
    return new is old if is_unbroken else old <= new <= Kind.CALL_NAME


def _lost_space(text: str, shown: str) -> str:
    space, shown_space = (len(one) - len(one.lstrip()) for one in (text, shown))
    return text[: max(0, space - shown_space)] if shown.strip() else ""
