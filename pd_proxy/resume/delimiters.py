"""The delimiters with which models set off reasoning and tool calls, as /detokenize shows them.

A parser swallows these, so a client never sees them. We know no model's delimiters for certain.
Where a pattern here does not match, a resume either does without it or ends in an error.
"""

import re

# As in <think>, [TOOL_CALLS] and ◁think▷.
_OPENERS = ("<", "[", "◁")
WHOLE = re.compile(r"\s*(?:<[^<>\s]+>|\[/?[A-Z_]+\]|◁[^▷]+▷)\s*")
_DELIMITER_OR_ITS_START = re.compile(r"<[^<>\s]*(?:>|\Z)|\[/?[A-Z_]*(?:\]|\Z)|◁")
END_OF_REASONING = re.compile(
    r"</[^<>\s]*(?:think|reason|thought)[^<>\s]*>|\[/THINK\]|◁/think▷|<channel\|>"
)
START_OF_CALLS = re.compile(r"<[^<>\s/]*(?:tool|function)[^<>\s]*>|\[TOOL_CALLS\]")
# After one of these, a parser is back in the state in which it began its content.
END_OF_CALLS = re.compile(r"</[^<>\s]*(?:tool|function)_calls?>")
# The prompt of gpt-oss ends so. Its parser ignores the prompt, and so cannot pick up a reply.
HARMONY_TURN = "<|start|>assistant"


def may_start(text: str) -> bool:
    return text.lstrip().startswith(_OPENERS)


def may_occur_in(text: str) -> bool:
    """Say whether the text has a delimiter, or ends in what could grow into one."""
    return _DELIMITER_OR_ITS_START.search(text) is not None
