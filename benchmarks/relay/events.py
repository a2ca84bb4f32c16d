"""The events of a stream, byte for byte as vLLM writes them on each route.

Each writer yields one list of events per engine step. The bytes are from captures of vLLM 0.32,
and from the source of 0.11, 0.18 and 0.35.
"""

import itertools
import json
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

Steps = Iterator[list[bytes]]

_TEXTS = [
    *(" the", " a", " of", ",", ".", " is", " capital", " weather", " function", "ing", " I", "1"),
    *("\n", "\n\n", "    ", '":', ' "', "[", "]", "}", "\\", " naïve", "天气", " international"),
]
_rng = random.Random(0)
# Frequent tokens have short ids, so these have from one to six digits.
_IDS = [int(150_000 ** _rng.random()) for _ in range(4096)]
_PROMPT_IDS = b"".join(b"%d," % one for one in _IDS)
_PROMPT_ID_ENDS = [at for at, byte in enumerate(_PROMPT_IDS) if byte == ord(",")]
DONE = b"data: [DONE]\n\n"
FINGERPRINT = b',"system_fingerprint":"vllm-0.32.0-4e49fac1"'
_USAGE = b',"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d%b}'
CACHED = b',"prompt_tokens_details":{"cached_tokens":0,"created_cache_tokens":0}'

CONTENT = b'{"content":"%b"}'
REASONING = b'{"reasoning":"%b"}'
ARGUMENTS = b'{"content":null,"tool_calls":[{"index":0,"function":{"arguments":"%b"}}]}'
NAME = (
    b'{"content":null,"tool_calls":[{"id":"chatcmpl-tool-b77c2f9ba542556e","type":"function",'
    b'"index":0,"function":{"name":"tool_0"}}]}'
)
SILENT = b"{}"
_FIRST_CHOICE = b'[{"index":0,'
_EVICTION = (
    b'{"index":0,"delta":{"content":""},"logprobs":null,"finish_reason":"stop",'
    b'"stop_reason":"recomputed","token_ids":[]}]}\n\n'
)
# The delta of each token in a chat reply of the given length.
Plan = Callable[[int], list[bytes]]


def text_of(token_id: int) -> str:
    return _TEXTS[token_id % len(_TEXTS)]


def reply_ids(seed: int, tokens: int) -> list[int]:
    """A reply follows from its request's seed, so that the client can check it."""
    return [_IDS[(seed + position) % len(_IDS)] for position in range(tokens)]


# Each token's text as it stands inside a JSON string, and its `token_ids` field.
_VOCABULARY = [
    (json.dumps(text_of(one), ensure_ascii=False)[1:-1].encode(), b"[%d]" % one) for one in _IDS
]


@dataclass(frozen=True)
class Asked:
    """What a request asks the engine for."""

    request_id: bytes
    seed: int
    prompt_tokens: int
    given_ids: bytes  # the prompt, if it came as token ids
    tokens: int
    ids: bool
    usage: bool
    continuous_usage: bool
    choices: int
    is_resumed: bool

    def output(self) -> Iterator[tuple[int, bytes, bytes]]:
        """Yield each token's number from 1, its text, and its `token_ids` field."""
        for position in range(self.tokens):
            text, ids = _VOCABULARY[(self.seed + position) % len(_VOCABULARY)]
            yield position + 1, text, ids if self.ids else b"null"

    def prompt_ids(self) -> bytes:
        if not self.ids:
            return b"null"
        if self.given_ids:
            return self.given_ids
        whole, last = divmod(self.prompt_tokens - 1, len(_VOCABULARY))
        return b"[%b%b]" % (_PROMPT_IDS * whole, _PROMPT_IDS[: _PROMPT_ID_ENDS[last]])

    def usage_at(self, tokens: int, details: bytes = b"") -> bytes:
        return _USAGE % (self.prompt_tokens, self.prompt_tokens + tokens, tokens, details)

    def running_usage(self, tokens: int) -> bytes:
        return self.usage_at(tokens) if self.continuous_usage else b""

    def ending(self, head: bytes, fingerprint: bytes) -> list[bytes]:
        counts = self.usage_at(self.tokens * self.choices, CACHED)
        usage = b"%b]%b%b}\n\n" % (head, counts, fingerprint)
        return [usage, DONE] if self.usage else [DONE]


def new_id() -> bytes:
    return b"%016x" % _rng.getrandbits(64)


def _head(asked: Asked, prefix: bytes, kind: bytes) -> bytes:
    head = b'data: {"id":"%b-%b","object":"%b","created":1798173104,"model":"bench","choices":['
    return head % (prefix, asked.request_id, kind)


def completions(
    asked: Asked,
    more: bytes = b"",
    tail: bytes = b"",
    fingerprint: bytes = FINGERPRINT,
    timed: bool = False,
) -> Steps:
    """`more` follows the token ids, and `tail` the choices. A `timed` token's text is the time."""
    head, prompt_ids = _head(asked, b"cmpl", b"text_completion"), asked.prompt_ids()
    event = head + (
        b'{"index":0,"text":"%b","logprobs":null,"finish_reason":%b,"stop_reason":null,'
        b'"prompt_token_ids":%b,"token_ids":%b' + more + b"}]%b}\n\n"
    )
    for number, word, ids in asked.output():
        text = b"%019d" % time.monotonic_ns() if timed else word
        usage = asked.running_usage(number)
        if number < asked.tokens:
            yield [event % (text, b"null", prompt_ids, ids, usage + tail)]
        else:
            rest = usage + (b"" if asked.usage else fingerprint) + tail
            last = event % (text, b'"length"', prompt_ids, ids, rest)
            yield [last, *asked.ending(head, fingerprint)]
        prompt_ids = b"null"


def chat(asked: Asked, plan: Plan, tail: bytes = b"") -> Steps:
    """`tail` follows the choices. A token that shows nothing has an event only for its id."""
    head, deltas = _head(asked, b"chatcmpl", b"chat.completion.chunk"), plan(asked.tokens)
    event = head + b'{"index":0,"delta":%b,"logprobs":null,"finish_reason":%b}]%b}\n\n'
    prompt = b',"prompt_token_ids":%b,"prompt_text":null' % asked.prompt_ids()
    role = b'{"role":"assistant","content":""}'
    step = [event % (role, b"null", asked.running_usage(0) + prompt)]
    for (number, text, ids), kind in zip(asked.output(), deltas, strict=True):
        delta, usage = kind.replace(b"%b", text), asked.running_usage(number)
        if number == asked.tokens:
            reason = b"tool_calls" if NAME in deltas else b"length"
            finish = b'"%b","stop_reason":null,"token_ids":%b' % (reason, ids)
            rest = usage + (b"" if asked.usage else FINGERPRINT) + tail
            step += [event % (delta, finish, rest), *asked.ending(head, FINGERPRINT)]
        elif asked.ids or kind != SILENT:
            step.append(event % (delta, b'null,"token_ids":' + ids, usage + tail))
        yield step
        step = []


def chat_with_choices(asked: Asked, plan: Plan) -> Steps:
    """Each choice has its own events. Only the last one is followed by the stream's ending."""
    for step in chat(asked, plan):
        own = [event for event in step if _FIRST_CHOICE in event]
        yield [
            event.replace(_FIRST_CHOICE, b'[{"index":%d,' % index, 1)
            for index in range(asked.choices)
            for event in own
        ] + step[len(own) :]


def evicted_chat(asked: Asked, plan: Plan, after: int) -> Steps:
    """vllm-ascend gives the request up after some tokens, unless it has been resumed already."""
    if asked.is_resumed:
        yield from chat(asked, plan)
        return
    yield from itertools.islice(chat(asked, plan), after)
    head = _head(asked, b"chatcmpl", b"chat.completion.chunk")
    yield [head + _EVICTION, DONE]


def typed(name: bytes, fields: bytes = b"") -> bytes:
    return b'event: %b\ndata: {"type":"%b"%b}\n\n' % (name, name, fields)


def messages(asked: Asked) -> Steps:
    message = (
        b',"message":{"id":"chatcmpl-%b","type":"message","role":"assistant","content":[],'
        b'"model":"bench","stop_reason":null,"stop_sequence":null,'
        b'"usage":{"input_tokens":%d,"output_tokens":0}}'
    )
    end = (
        b',"delta":{"stop_reason":"max_tokens","stop_sequence":null},"usage":{"input_tokens":%d,'
        b'"output_tokens":%d,"cache_creation_input_tokens":0,"cache_read_input_tokens":0}'
    )
    delta = typed(b"content_block_delta", b',"delta":{"type":"text_delta","text":"%b"},"index":0')
    step = [
        typed(b"message_start", message % (asked.request_id, asked.prompt_tokens)),
        typed(b"content_block_start", b',"content_block":{"type":"text","text":""},"index":0'),
    ]
    for number, text, _ in asked.output():
        step.append(delta % text)
        if number == asked.tokens:
            step += [
                typed(b"content_block_stop", b',"index":0'),
                typed(b"message_delta", end % (asked.prompt_tokens, number)),
                typed(b"message_stop"),
            ]
        yield step
        step = []


_RESPONSE = (
    b'"response":{"id":"resp_%b","created_at":1798173120,"incomplete_details":%b,'
    b'"instructions":null,"metadata":null,"model":"bench","object":"response","output":[%b],'
    b'"parallel_tool_calls":true,"temperature":0.0,"tool_choice":"none","tools":[],"top_p":1.0,'
    b'"background":false,"max_output_tokens":%d,"max_tool_calls":null,"previous_response_id":null,'
    b'"prompt":null,"reasoning":null,"service_tier":"auto","status":"%b","text":null,'
    b'"top_logprobs":null,"truncation":"disabled","usage":%b,"user":null,"presence_penalty":0.0,'
    b'"frequency_penalty":0.0,"kv_transfer_params":null,"ec_transfer_params":null,'
    b'"input_messages":null,"output_messages":null}'
)
_RESPONSE_USAGE = (
    b'{"input_tokens":%d,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0,'
    b'"input_tokens_per_turn":[],"cached_tokens_per_turn":[]},"output_tokens":%d,'
    b'"output_tokens_details":{"reasoning_tokens":0,"tool_output_tokens":0,'
    b'"output_tokens_per_turn":[],"tool_output_tokens_per_turn":[]},"total_tokens":%d}'
)
_ITEM = (
    b'{"id":"msg_%b","content":[%b],"role":"assistant","status":"%b","type":"message","phase":null}'
)
_PART = b'{"annotations":[],"text":"%b","type":"output_text","logprobs":%b}'


def _numbered(name: bytes, number: int, before: bytes, after: bytes = b"") -> bytes:
    event = b'event: response.%b\ndata: {%b,"sequence_number":%d%b,"type":"response.%b"}\n\n'
    return event % (name, before, number, after, name)


def responses(asked: Asked) -> Steps:
    response_id, item_id, texts = asked.request_id, new_id(), []
    started = _RESPONSE % (response_id, b"null", b"", asked.tokens, b"in_progress", b"null")
    of_item = b'"item":%b,"output_index":0'
    of_part = b'"content_index":0,"item_id":"msg_%b","output_index":0,"part":%%b' % item_id
    of_text = b'"content_index":0,%%b"item_id":"msg_%b","logprobs":[],"output_index":0' % item_id
    step = [
        _numbered(b"created", 0, started),
        _numbered(b"in_progress", 1, started),
        _numbered(b"output_item.added", 2, of_item % (_ITEM % (item_id, b"", b"in_progress"))),
        _numbered(b"content_part.added", 3, of_part % (_PART % (b"", b"[]"))),
    ]
    for number, text, _ in asked.output():
        texts.append(text)
        step.append(
            _numbered(b"output_text.delta", number + 3, of_text % (b'"delta":"%b",' % text))
        )
        if number == asked.tokens:
            whole = b"".join(texts)
            part = _PART % (whole, b"null")
            item = _ITEM % (item_id, part, b"completed")
            usage = _RESPONSE_USAGE % (asked.prompt_tokens, number, asked.prompt_tokens + number)
            why = b'{"reason":"max_output_tokens"}'
            ended = _RESPONSE % (response_id, why, item, number, b"incomplete", usage)
            step += [
                _numbered(b"output_text.done", number + 4, of_text % b"", b',"text":"%b"' % whole),
                _numbered(b"content_part.done", number + 5, of_part % part),
                _numbered(b"output_item.done", number + 6, of_item % item),
                _numbered(b"completed", number + 7, ended),
            ]
        yield step
        step = []
