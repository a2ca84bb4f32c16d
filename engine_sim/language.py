"""A stand-in for a tokenizer and a model.

The next token depends on every token before it and on nothing else, as under greedy sampling.
A test can therefore tell from the text alone whether a decoder used the wrong prompt's KV.
"""

import re
import zlib
from collections.abc import Iterable

from engine_sim import vocabulary

_WORDS = (
    " simulated", " tokens", " flow", " from", " the", " ranks", " in", " lockstep", " and",
    " each", " step", " waits", " for", " all", " while", " a", " cache", " moves", " to",
    " decode", " prefill", " node", " barrier", " stream", " quietly", " again", " café",
    " 同步", " 🙂", ' "idle"', " one", " group",
)  # fmt: skip
_WORD_IDS = {word: number for number, word in enumerate(_WORDS)}
_BYTES = {number: word.encode() for word, number in _WORD_IDS.items()} | vocabulary.BYTES
_KNOWN_IDS = _WORD_IDS | vocabulary.MARK_IDS
_MARK = re.compile(f"({'|'.join(map(re.escape, vocabulary.MARK_IDS))})")
_PIECE = re.compile(r"\s*\S+|\s+")
_VOCABULARY = 2**20
_MASK = 2**64 - 1

# A hash of a sequence of tokens. It stands in for that sequence's KV cache. That of the empty
# sequence is the version of the weights.
Context = int


def tokenize(text: str) -> list[int]:
    return [_token_id(piece) for part in _MARK.split(text) for piece in _PIECE.findall(part)]


def detokenize(tokens: Iterable[int]) -> str:
    """Only words that the simulator generates can be recovered. Other ids become ` <id>`."""
    return b"".join(_BYTES.get(one) or b" <%d>" % one for one in tokens).decode(errors="replace")


def absorb(tokens: Iterable[int], context: Context = 0) -> Context:
    """Return the context that results from appending `tokens` to `context`."""
    for token in tokens:
        context = ((context ^ (context >> 29)) * 6364136223846793005 + token + 1) & _MASK
    return context


def next_token(context: Context) -> int:
    return zlib.crc32(context.to_bytes(8)) % len(_WORDS)


def continuation(prompt: list[int], length: int, weights_version: int = 0) -> list[int]:
    """Return the correct reply to a prompt, so that a test can check what a proxy delivered."""
    context, tokens = absorb(prompt, weights_version), []
    for _ in range(length):
        tokens.append(next_token(context))
        context = absorb(tokens[-1:], context)
    return tokens


def _token_id(piece: str) -> int:
    if piece in _KNOWN_IDS:
        return _KNOWN_IDS[piece]
    return len(_WORDS) + zlib.crc32(piece.encode(errors="replace")) % _VOCABULARY
