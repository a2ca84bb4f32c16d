"""Finding a custom tool's input in the arguments of the function that stands for it."""

import json
import re

_OPEN_STRING = re.compile(r'\s*\{\s*"input"\s*:\s*"((?:[^"\\]|\\u[0-9a-fA-F]{4}|\\[^u])*)')


def input_so_far(arguments: str) -> str:
    """White space at the end waits for what follows it, as in vLLM."""
    if not (found := _OPEN_STRING.match(arguments.rstrip())):
        return ""
    try:
        return str(json.loads(f'"{found[1]}"'))
    except ValueError:
        return ""


def whole_input(arguments: str) -> str:
    """Arguments of another form, such as those of a call that was cut short, are given raw."""
    try:
        parsed = json.loads(arguments)
    except ValueError:
        return arguments
    match parsed:
        case {"input": str(text)}:
            return text
    return arguments
