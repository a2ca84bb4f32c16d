"""Checking a reply against the simulator's oracle."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec

from benchmarks.tenants.crowd.mix import Ask
from benchmarks.tenants.crowd.tries import Outcome
from engine_sim.config import Config
from engine_sim.oracle import right_reply

ENGINE = Config("decode", parser="streaming", version="0.32")


@dataclass
class _Choice:
    content: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)
    finish_reason: str | None = None

    def add(self, piece: dict[str, Any]) -> None:
        message = piece.get("message") or piece.get("delta") or {}
        self.content += piece.get("text") or message.get("content") or ""
        self.finish_reason = piece.get("finish_reason") or self.finish_reason
        for call in message.get("tool_calls") or ():
            if (index := call.get("index", len(self.calls))) == len(self.calls):
                self.calls.append(("", ""))
            (name, arguments), more = self.calls[index], call["function"]
            self.calls[index] = name + more.get("name", ""), arguments + more.get("arguments", "")


def judge(ask: Ask, reply: bytes) -> Outcome:
    """Judge a reply with status 200 that was read to its end."""
    events = [reply]
    if ask.body["stream"]:
        events = [line[6:] for line in reply.split(b"\n") if line.startswith(b"data: {")]
    choices = defaultdict[int, _Choice](_Choice)
    for event in map(msgspec.json.decode, events):
        if "error" in event:
            return Outcome.ERROR_INSIDE
        for piece in event["choices"]:
            choices[piece["index"]].add(piece)
    right = right_reply(ask.path, ask.body, ENGINE)
    choice = _Choice(right.content, right.calls, right.finish_reason)
    is_right = choices == dict.fromkeys(range(ask.body.get("n", 1)), choice)
    is_ended = reply.endswith(b"data: [DONE]\n\n") or not ask.body["stream"]
    return Outcome.WHOLE if is_right and is_ended else Outcome.WRONG
