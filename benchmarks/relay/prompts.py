"""What the benchmark's clients say: prose, code and JSON, with escapes and text beyond ASCII."""

import functools
import json
import random
from typing import Any

import msgspec

Json = dict[str, Any]

_PROSE = (
    "the a of to and in that is for it with as on be this which not are when from each request "
    "engine function returns value error test file change because should before after already"
)
_ODD_PIECES = [
    *(".\n\n", ",", ":\n    ", '"quoted"', "it's", "\n\tif x < 3 && y:\n", "C:\\temp\\a.txt"),
    *('{"path": "src/main.py", "line": 42}', "naïve", "—", "größer", "天气很好", "🙂", "2027"),
]
_SYSTEM_BYTES, _TOOLS = 12_000, 20


@functools.cache
def _corpus() -> str:
    rng, words = random.Random(0), _PROSE.split()
    pieces = (rng.choice(_ODD_PIECES if rng.random() < 0.12 else words) for _ in range(100_000))
    return " ".join(pieces)


@functools.cache
def _characters_per_byte() -> float:
    return len(_corpus()) / len(msgspec.json.encode(_corpus()))


def text(size: int, rng: random.Random) -> str:
    """Return a text that takes about `size` bytes in JSON."""
    corpus = _corpus()
    whole, rest = divmod(round(size * _characters_per_byte()), len(corpus))
    start = rng.randrange(len(corpus) - rest)
    return corpus[start : start + rest] + corpus * whole


def tool(number: int) -> Json:
    rng = random.Random(number)
    properties = {
        name: {"type": "string", "description": text(150, rng)}
        for name in ("path", "pattern", "content")
    }
    parameters = {"type": "object", "properties": properties, "required": ["path"]}
    function = {"name": f"tool_{number}", "description": text(700, rng), "parameters": parameters}
    return {"type": "function", "function": function}


class Conversation:
    """An agent's history, which each turn extends. All agents share a system prompt and tools."""

    def __init__(self, size: int, rng: random.Random) -> None:
        self.tools = [tool(number) for number in range(_TOOLS)]
        self.messages: list[Json] = [
            {"role": "system", "content": text(_SYSTEM_BYTES, random.Random(0))},
            {"role": "user", "content": text(600, rng)},
        ]
        self._rng = rng
        size -= len(msgspec.json.encode([self.tools, self.messages]))
        while size > 0:
            self.add_turn()
            size -= len(msgspec.json.encode(self.messages[-2:]))

    def add_turn(self, ending: str = "") -> None:
        """Add a call and its result, about 800 tokens in all. The result ends in `ending`."""
        rng = self._rng
        call_id = f"chatcmpl-tool-{rng.getrandbits(64):016x}"
        arguments = json.dumps({"path": "src/main.py", "content": text(200, rng)})
        function = {"name": f"tool_{rng.randrange(_TOOLS)}", "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        result = text(rng.randrange(200, 4600), rng) + ending
        self.messages += [
            {"role": "assistant", "content": text(250, rng), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]
