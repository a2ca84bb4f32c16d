"""The bodies of vLLM's derender route, which runs the chat parsers over given token ids."""

from collections.abc import Sequence
from typing import Any

import msgspec

Json = dict[str, Any]


class _Choice(msgspec.Struct):
    delta: Json


class _Chunk(msgspec.Struct):
    choices: tuple[_Choice]


class _Answer(msgspec.Struct):
    chunk: _Chunk


def request_fields(
    chat: msgspec.Raw,
    prompt: msgspec.Raw,
    earlier: Sequence[list[int]],
    call_ids: Sequence[str],
    ids: list[int],
    finish_reason: str | None,
) -> Json:
    """Ask for the delta of `ids`, after the parser has been fed each list in `earlier`."""
    state = {
        "output_token_ids": [one for chunk in earlier for one in chunk],
        "output_chunk_lens": list(map(len, earlier)),
        "role_sent": True,
        "tools_streamed": bool(call_ids),
        "last_tool_call_ids": call_ids,
    }
    choice = {"index": 0, "token_ids": ids, "finish_reason": finish_reason}
    return {
        "stream": True,
        "chat_request": chat,
        "prompt_token_ids": prompt,
        "stream_state": state,
        "generate_chunk": {"request_id": "resume", "choices": [choice]},
    }


def read_delta(answer: bytes) -> Json:
    """Return the delta as the chat route would write it. Raises ValueError or RecursionError."""
    [choice] = msgspec.json.decode(answer, type=_Answer).chunk.choices
    delta: Json = _without_nulls(choice.delta)
    return {key: value for key, value in delta.items() if value}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
