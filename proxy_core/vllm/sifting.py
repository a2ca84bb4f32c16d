"""Telling an ordinary token's event from all others, so that it can take the fast path.

An event is ordinary if it only adds to one choice's text, reasoning or tool arguments. The types
below say so: decoding fails on a finish reason, an error, a role, a call's name or a usage that
needs correcting. Fields that are not named here are skipped, and their order does not matter.
An event that is not ordinary goes to a parser, which is slower but gives the same result.
"""

from collections.abc import Callable
from typing import Annotated

import msgspec

from proxy_core.vllm.token_ids import NO_IDS, Kind, pack_note

# Takes one event. If that is ordinary, returns what the client gets, framed as an HTTP chunk, and
# a packed note of it. Either can be empty.
Sift = Callable[[bytes], tuple[bytes, bytes] | None]

_IDS_KEY = b'"token_ids"'
# Plain numbers pack faster than the members of an enum.
_NOTHING, _REASONING, _CONTENT, _, _ARGUMENTS = map(int, Kind)


class _Function(msgspec.Struct, gc=False):
    name: None = None
    arguments: str | None = None


class _Call(msgspec.Struct, gc=False):
    function: _Function


class _Delta(msgspec.Struct, gc=False):
    role: None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # its name in older versions
    tool_calls: list[_Call] | None = None


class _Choice(msgspec.Struct, gc=False):
    finish_reason: None = None
    prompt_token_ids: None = None
    token_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]] | None = None
    text: str | None = None
    delta: _Delta | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens_details: None = None


class _Event(msgspec.Struct, gc=False):
    choices: tuple[_Choice]
    error: None = None
    usage: _Usage | None = None


_decode = msgspec.json.Decoder(_Event).decode


def sift_choice(event: bytes) -> tuple[bytes, bytes] | None:
    """Pass an ordinary event of a completion or a chat on as it is."""
    try:
        _decode(event.removeprefix(b"data:"))
    except (ValueError, RecursionError):
        return None
    return b"%x\r\n%b\r\n" % (len(event), event), b""


def sift_choice_for_ids(event: bytes) -> tuple[bytes, bytes] | None:
    """Like `sift_choice`, but move the token ids, which the client did not ask for, into a note."""
    # This runs once per token.
    try:
        [choice] = _decode(event.removeprefix(b"data:")).choices
    except (ValueError, RecursionError):
        return None
    kind, text, ids = _CONTENT, choice.text, choice.token_ids
    if delta := choice.delta:
        text, reasoning = delta.content, delta.reasoning or delta.reasoning_content
        if calls := delta.tool_calls:
            if text or reasoning or len(calls) > 1:
                return None
            kind, text = _ARGUMENTS, calls[0].function.arguments
        elif reasoning:
            if text:
                return None
            kind, text = _REASONING, reasoning
        elif not text and ids and b'"delta":{}' in event and event.count(b'"delta"') == 1:
            # The engine sends this event only because we asked for ids.
            return b"", pack_note((_NOTHING, "", ids))
    if not text:
        return None
    if ids is not None:
        before, _, after = event.partition(_IDS_KEY)
        # A field that we do not know could have the same key inside.
        if after[:2] != b":[" or _IDS_KEY in after:
            return None
        event = before + NO_IDS + after.partition(b"]")[2]
    return b"%x\r\n%b\r\n" % (len(event), event), pack_note((kind, text, ids))
