"""Making one reply out of the replies to the parts of a split request."""

from typing import Any

import msgspec

from pd_proxy.splitting.parts import Part
from proxy_core.api.choices import DONE_EVENT, IDENTITY
from proxy_core.api.events import Event, Usage
from proxy_core.errors import ProxyError
from proxy_core.http.events import as_event, payloads

Json = dict[str, Any]

_OF_OUTPUT = ("completion_", "reasoning_")
_OBJECT = msgspec.json.Decoder(Json)


class Merger:
    """Joins the parts' choices under the id of whichever answers first, and adds up their usage."""

    def __init__(self, has_roles: bool = True) -> None:
        self._has_roles = has_roles  # in events of their own, which open the choices
        self._envelope: Json = {}
        self._choices: list[Json] = []
        self._usage: Usage = {}
        self._roles_sent = False

    @property
    def usage(self) -> Usage:
        return self._usage

    def add_reply(self, part: Part, reply: bytes) -> None:
        whole = self._take(part, reply)
        self._choices += whole["choices"]
        self._add_usage(part, whole)

    def reply(self) -> bytes:
        choices = sorted(self._choices, key=lambda choice: choice["index"])
        return msgspec.json.encode(self._envelope | {"choices": choices, "usage": self._usage})

    def events(self, part: Part, theirs: Event) -> list[bytes]:
        """Return what the client gets for one part's event. An error event goes on as it is."""
        if theirs.is_comment or theirs.is_bare_end:
            return []
        event = self._take(part, payloads(theirs.to_bytes())[0])
        if event.get("choices") == [] and event.get("usage"):
            self._add_usage(part, event)
            return []
        return list(map(as_event, self._in_order(part, event)))

    def last_events(self) -> bytes:
        totals = self._envelope | {"choices": [], "usage": self._usage}
        totals.pop("prompt_token_ids", None)
        return (as_event(totals) if self._usage else b"") + DONE_EVENT

    def _take(self, part: Part, text: bytes) -> Json:
        try:
            piece = _OBJECT.decode(text)
            if "error" in piece:
                return piece
            piece["choices"] = [choice | {"index": part.index} for choice in piece["choices"]]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ProxyError(502, "a decoder sent a reply with no choices to merge") from None
        self._envelope = self._envelope or piece
        return piece | {key: self._envelope[key] for key in IDENTITY if key in piece}

    def _in_order(self, part: Part, event: Json) -> list[Json]:
        """OpenAI's SDK fails unless a chat's choices first appear in order, as vLLM's roles do."""
        choice = (event.get("choices") or [{}])[0]
        delta = choice.get("delta")
        if not (self._has_roles and isinstance(delta, dict) and delta.get("role")):
            return [event]
        opening = choice | {"delta": {"role": delta["role"], "content": ""}, "finish_reason": None}
        indexes = () if self._roles_sent else range(part.of)
        events = [event | {"choices": [opening | {"index": index}]} for index in indexes]
        self._roles_sent = True
        has_more = any(value for key, value in delta.items() if key != "role")
        return [*events, event] if has_more or choice.get("finish_reason") else events

    def _add_usage(self, part: Part, piece: Json) -> None:
        usage = piece.get("usage") or {}
        if not part.is_first_sample:
            # A prompt counts once, however many samples it has.
            made = {key: value for key, value in usage.items() if key.startswith(_OF_OUTPUT)}
            usage = made | {"total_tokens": usage.get("completion_tokens")}
        self._usage = _sum(self._usage, usage)


def _sum(left: Any, right: Any) -> Any:
    if isinstance(left, dict) and isinstance(right, dict):
        return {key: _sum(left.get(key), right.get(key)) for key in left | right}
    if isinstance(left, int) and isinstance(right, int):
        return left + right
    return right if left is None else left
