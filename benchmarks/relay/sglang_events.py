"""The events of a stream, byte for byte as in captures of SGLang 1.0.

Each writer yields one list of events per engine step.
"""

from dataclasses import replace

import msgspec

from benchmarks.relay.bodies import Body
from benchmarks.relay.events import (
    ARGUMENTS,
    CONTENT,
    DONE,
    NAME,
    REASONING,
    Asked,
    Plan,
    Steps,
    reply_ids,
    typed,
)

_USAGE = (
    b',"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d,'
    b'"prompt_tokens_details":{"cached_tokens":%d},"reasoning_tokens":0,'
    b'"completion_tokens_details":{"reasoning_tokens":0}}'
)
_CACHED_TOKENS = 1
_CALL = b'{"role":null,"content":null,"reasoning_content":null,"tool_calls":[{%b}]}'
_FUNCTION = b'"id":%b,"index":0,"type":"function","function":{"name":%b,"arguments":"%b"}'
# SGLang's delta for each of vLLM's. A token that shows nothing has no event.
_DELTAS = {
    CONTENT: b'{"reasoning_content":null,"content":"%b"}',
    REASONING: b'{"reasoning_content":"%b"}',
    NAME: _CALL % (_FUNCTION % (b'"call_d605a4db17fd49e1a2eb8378"', b'"tool_0"', b"")),
    ARGUMENTS: _CALL % (_FUNCTION % (b"null", b"null", b"%b")),
}
_WITH_TOOLS = _DELTAS | {CONTENT: b'{"role":null,"content":"%b","reasoning_content":null}'}


def usage_at(asked: Asked, tokens: int) -> bytes:
    return _USAGE % (asked.prompt_tokens, asked.prompt_tokens + tokens, tokens, _CACHED_TOKENS)


def output_ids(asked: Asked) -> bytes:
    return msgspec.json.encode(reply_ids(asked.seed, asked.tokens))


def _head(asked: Asked, kind: bytes) -> bytes:
    head = b'data: {"id":"%b","object":"%b","created":1798861689,"model":"bench","choices":['
    return head % (asked.request_id, kind)


def _ending(asked: Asked, head: bytes) -> list[bytes]:
    return [b"%b]%b}\n\n" % (head, usage_at(asked, asked.tokens)), DONE] if asked.usage else [DONE]


def completions(asked: Asked) -> Steps:
    head = _head(asked, b"text_completion")
    event = head + (
        b'{"index":0,"text":"%b","logprobs":null,"finish_reason":%b,"matched_stop":null%b}]%b}\n\n'
    )
    prompt_ids = b',"prompt_token_ids":%b' % asked.prompt_ids()
    for number, text, ids in asked.output():
        more = b',"token_ids":%b%b' % (ids, prompt_ids) if asked.ids else b""
        usage = usage_at(asked, number) if asked.continuous_usage else b',"usage":null'
        if number < asked.tokens:
            yield [event % (text, b"null", more, usage)]
        else:
            yield [event % (text, b'"length"', more, usage), *_ending(asked, head)]
        prompt_ids = b""


def chat(asked: Asked, plan: Plan, request: Body) -> Steps:
    """The finish reason has an event of its own, and so have all the token ids, after it."""
    head, kinds = _head(asked, b"chat.completion.chunk"), plan(asked.tokens)
    event = head + (
        b'{"index":0,"delta":%b,"logprobs":null,"finish_reason":%b,"matched_stop":null}]%b}\n\n'
    )
    deltas = _WITH_TOOLS if request.tools else _DELTAS
    step = [event % (b'{"reasoning_content":null,"role":"assistant","content":""}', b"null", b"")]
    for (number, text, _), kind in zip(asked.output(), kinds, strict=True):
        if kind in deltas:
            usage = usage_at(asked, number) if asked.continuous_usage else b""
            step.append(event % (deltas[kind].replace(b"%b", text), b"null", usage))
        if number == asked.tokens:
            reason = b'"tool_calls"' if NAME in kinds else b'"length"'
            step.append(event % (b'{"reasoning_content":null}', reason, b""))
            step += [*_last_ids(asked, head, request), *_ending(asked, head)]
        yield step
        step = []


def _last_ids(asked: Asked, head: bytes, request: Body) -> list[bytes]:
    lists = []
    if request.return_input_ids_in_sglext:
        lists.append(b'"input_ids":%b' % replace(asked, ids=True).prompt_ids())
    if request.return_output_ids_in_sglext:
        lists.append(b'"output_ids":[%b]' % output_ids(asked))
    return [b'%b],"usage":null,"sglext":{%b}}\n\n' % (head, b",".join(lists))] if lists else []


def messages(asked: Asked) -> Steps:
    message = (
        b',"message":{"id":"msg_%b","type":"message","role":"assistant","content":[],'
        b'"model":"bench","usage":{"input_tokens":%d,"output_tokens":0,'
        b'"cache_read_input_tokens":%d}}'
    ) % (asked.request_id, asked.prompt_tokens - _CACHED_TOKENS, _CACHED_TOKENS)
    end = b',"delta":{"stop_reason":"%b"},"usage":{"output_tokens":%d}'
    delta = typed(b"content_block_delta", b',"index":0,"delta":{"type":"text_delta","text":"%b"}')
    step = [
        typed(b"message_start", message),
        typed(b"content_block_start", b',"index":0,"content_block":{"type":"text","text":""}'),
    ]
    for number, text, _ in asked.output():
        step.append(delta % text)
        if number == asked.tokens:
            step += [
                typed(b"content_block_stop", b',"index":0'),
                # Most real replies end so, and only this reason has the proxy confirm the end.
                typed(b"message_delta", end % (b"end_turn", number)),
                typed(b"message_stop"),
            ]
        yield step
        step = []
