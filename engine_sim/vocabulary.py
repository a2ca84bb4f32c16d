"""The tokens that reasoning, tool calls and JSON need, beside the words of plain text."""

import re

# These ids lie above every id that `language.tokenize` gives to a word.
_FIRST_ID = 1_100_000

_SPECIAL = ("<|im_end|>", "<|assistant|>", "<|tool|>", "<|/tool|>")
_MARKS = (*_SPECIAL, "<think>", "</think>", "<tool_call>", "</tool_call>")
_PIECES = (
    ".\n", "\n\n", ", ", '{"', '":', ' "', '",', "}}", "name", "arguments", "get", "weather",
    "city", "unit", "answer", "true", "false", "null",
)  # fmt: skip
# A space and the start of a character, as byte-level tokenizers have them.
_FRAGMENTS = (b" \xf0\x9f", b" \xe6")

_ALL = (
    *(text.encode() for text in (*_MARKS, *_PIECES)),
    *_FRAGMENTS,
    *(bytes([byte]) for byte in range(256)),
)
BYTES = dict(enumerate(_ALL, _FIRST_ID))
_IDS = {piece: token for token, piece in BYTES.items()}
_LONGEST_PIECE = re.compile(b"|".join(map(re.escape, sorted(_ALL, key=len, reverse=True))))

MARK_IDS = {mark: _IDS[mark.encode()] for mark in _MARKS}
END_OF_TEXT, TURN, TOOL, END_TOOL, THINK, END_THINK, CALL, END_CALL = MARK_IDS.values()
# An engine leaves special tokens out of a reply's text. It keeps the other marks.
SPECIAL_IDS = frozenset(MARK_IDS[mark] for mark in _SPECIAL)


def spell(text: str) -> list[int]:
    """Tokenize text so that it can be recovered. A character may be split across tokens."""
    return [_IDS[piece] for piece in _LONGEST_PIECE.findall(text.encode(errors="replace"))]
