"""The chat template. It writes into the prompt's ids all that the model needs to know."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from engine_sim.language import detokenize, tokenize
from engine_sim.vocabulary import END_THINK, END_TOOL, THINK, TOOL, TURN, spell

_PARAMETERS_SHOWN = 3


class Thinking(Enum):
    """Whether the model reasons. Each value holds the marks with which the prompt ends."""

    OFF = (THINK, END_THINK)
    ON = ()
    ALREADY_OPEN = (THINK,)


class Tool(NamedTuple):
    name: str
    schema: dict[str, Any]


def render(turns: str, thinking: Thinking, tools: Sequence[Tool]) -> list[int]:
    if thinking is Thinking.OFF and not tools:
        return tokenize(turns + "<assistant>")
    described = [token for tool in tools for token in _describe(tool)]
    return [*described, *tokenize(turns), TURN, *thinking.value]


def tools_in(prompt: list[int]) -> list[Tool]:
    """Return the tools as the model sees them: a name, and a few parameters that take strings."""
    tools, start = [], 0
    end = len(prompt) - prompt[::-1].index(END_TOOL) if END_TOOL in prompt else 0
    for position, token in enumerate(prompt[:end]):
        if token == TOOL:
            start = position + 1
        elif token == END_TOOL:
            name, *parameters = detokenize(prompt[start:position]).split("\n")
            properties = {parameter: {"type": "string"} for parameter in parameters}
            tools.append(Tool(name, {"type": "object", "properties": properties}))
    return tools


def _describe(tool: Tool) -> list[int]:
    properties = tool.schema.get("properties")
    parameters = list(properties)[:_PARAMETERS_SHOWN] if isinstance(properties, dict) else []
    return [TOOL, *spell("\n".join([tool.name, *parameters])), END_TOOL]
