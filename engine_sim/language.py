"""A stand-in for a tokenizer and a model.

The next token depends on every token before it and on nothing else, as under greedy sampling.
A test can therefore tell from the text alone whether a decoder used the wrong prompt's KV.
"""

import functools
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator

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
BLOCK_TOKENS = 16
# A long prompt is worked through in spans, each of which takes about a millisecond.
_SPAN_TOKENS, _SPAN_CHARACTERS = 128 * BLOCK_TOKENS, 2**14
_END_OF_WORD = re.compile(r"(?<=\S)\s")

# A hash of a sequence of tokens. It stands in for that sequence's KV cache. That of the empty
# sequence is the version of the weights.
Context = int


def tokenize(text: str) -> list[int]:
    return list(itertools.chain.from_iterable(token_spans(text)))


def token_spans(text: str) -> Iterator[list[int]]:
    """Yield the tokens, a span at a time. Recent spans are remembered, as are their contexts."""
    start = 0
    while end := _END_OF_WORD.search(text, start + _SPAN_CHARACTERS):
        yield _span_tokens(text[start : (start := end.start())])
    yield _span_tokens(text[start:])


def detokenize(tokens: Iterable[int]) -> str:
    """Only words that the simulator generates can be recovered. Other ids become ` <id>`."""
    return b"".join(_BYTES.get(one) or b" <%d>" % one for one in tokens).decode(errors="replace")


def absorb(tokens: Iterable[int], context: Context = 0) -> Context:
    """Return the context that results from appending `tokens` to `context`."""
    for token in tokens:
        context = ((context ^ (context >> 29)) * 6364136223846793005 + token + 1) & _MASK
    return context


def block_contexts(prompt: list[int], context: Context = 0) -> Iterator[list[Context]]:
    """Yield the contexts at the ends of the prompt's blocks, a span of them at a time.

    The last block may be short. Recent spans are remembered, so a second pass takes little time.
    """
    for start in range(0, len(prompt), _SPAN_TOKENS):
        contexts = _span_contexts(tuple(prompt[start : start + _SPAN_TOKENS]), context)
        yield contexts
        context = contexts[-1]


def context_of(prompt: list[int], weights_version: int) -> Context:
    """As `absorb`, but quick for a prompt that `block_contexts` has seen."""
    return [[weights_version], *block_contexts(prompt, weights_version)][-1][-1]


def next_token(context: Context) -> int:
    return zlib.crc32(context.to_bytes(8)) % len(_WORDS)


def continuation(prompt: list[int], length: int, weights_version: int = 0) -> list[int]:
    """Return the correct reply to a prompt, so that a test can check what a proxy delivered."""
    context, tokens = absorb(prompt, weights_version), []
    for _ in range(length):
        tokens.append(next_token(context))
        context = absorb(tokens[-1:], context)
    return tokens


@functools.lru_cache(maxsize=256)
def _span_tokens(text: str) -> list[int]:
    return [token for part in _MARK.split(text) for token in map(_token_id, _PIECE.findall(part))]


@functools.lru_cache(maxsize=256)
def _span_contexts(span: tuple[int, ...], context: Context) -> list[Context]:
    starts = range(0, len(span), BLOCK_TOKENS)
    return [context := absorb(span[start : start + BLOCK_TOKENS], context) for start in starts]


@functools.lru_cache(maxsize=2**14)
def _token_id(piece: str) -> int:
    if piece in _KNOWN_IDS:
        return _KNOWN_IDS[piece]
    return len(_WORDS) + zlib.crc32(piece.encode(errors="replace")) % _VOCABULARY
