"""The bodies that vLLM 0.32 does not stream, with the fields and sizes of captures."""

import base64
import functools
import random
from dataclasses import replace

import msgspec

from benchmarks.relay.events import CACHED, FINGERPRINT, Asked, reply_ids, text_of
from benchmarks.relay.shapes import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Tag

_BLOCK_TOKENS = 128
_CACHE_BLOCKS = 2**17
VECTOR = base64.b64encode(random.Random(0).randbytes(4 * 1024))  # of 1,024 dimensions
CONTEXT = _BLOCK_TOKENS * _CACHE_BLOCKS

VERSION = b'{"version":"0.32.0"}'
MODELS = (
    b'{"object":"list","data":[{"id":"bench","object":"model","created":1798173117,'
    b'"owned_by":"vllm","root":"bench","parent":null,"max_model_len":%d,"permission":[]}]}'
) % CONTEXT

_KV_PARAMS = (
    b'{"do_remote_prefill":true,"do_remote_decode":false,"remote_block_ids":[%b],'
    b'"remote_engine_id":"57c5e45b-52db-438d-a6b7-4c54e9a7d7bd",'
    b'"remote_request_id":"chatcmpl-%b-88d57f8d","remote_host":"127.0.0.1","remote_port":5600,'
    b'"tp_size":1,"dcp_size":1,"pp_size":1,"remote_num_tokens":%d,'
    b'"remote_blocks_expiry_time":null,"transfer_mode":"pull","remote_prefill_cached_tokens":0}'
)
_END = b',"kv_transfer_params":%(kv)b,"ec_transfer_params":null,"metrics":null}'
_COUNTS = b',"usage":{"input_tokens":%(prompt_tokens)d,"output_tokens":%(tokens)d}'
_BODIES = {
    COMPLETIONS: (
        b'{"id":"cmpl-%(id)b","object":"text_completion","created":1798173378,"model":"bench",'
        b'"choices":[%(choices)b],"service_tier":null' + FINGERPRINT + b"%(usage)b" + _END
    ),
    CHAT: (
        b'{"id":"chatcmpl-%(id)b","object":"chat.completion","created":1798173109,"model":"bench",'
        b'"choices":[%(choices)b],"service_tier":null' + FINGERPRINT + b"%(usage)b,"
        b'"prompt_logprobs":null,"prompt_token_ids":%(prompt_ids)b,"prompt_text":null' + _END
    ),
    MESSAGES: (
        b'{"id":"chatcmpl-%(id)b","type":"message","role":"assistant","model":"bench",'
        b'"content":[{"type":"text","text":%(text)b}],"stop_reason":"max_tokens"' + _COUNTS + _END
    ),
    RESPONSES: (
        b'{"id":"resp_%(id)b","object":"response","model":"bench","status":"incomplete",'
        b'"output":[],"tools":[],"tool_choice":"none","usage":{"input_tokens":%(prompt_tokens)d,'
        b'"output_tokens":%(tokens)d,"output_tokens_details":{"reasoning_tokens":0}},'
        b'"input_messages":%(prompt)b' + _END
    ),
}
_CHOICES = {
    COMPLETIONS: (
        b'{"index":%(index)d,"text":%(text)b,"logprobs":null,"finish_reason":"length",'
        b'"stop_reason":null,"token_ids":%(ids)b,"prompt_logprobs":null,'
        b'"prompt_token_ids":%(prompt_ids)b,"routed_experts":null}'
    ),
    CHAT: (
        b'{"index":%(index)d,"message":{"role":"assistant","content":%(text)b,"refusal":null,'
        b'"annotations":null,"audio":null,"function_call":null,"reasoning":null},"logprobs":null,'
        b'"finish_reason":"length","stop_reason":null,"token_ids":%(ids)b,"routed_experts":null}'
    ),
}
_GAUGES = b"""\
vllm:num_requests_running{engine="0",model_name="bench"} %d.0
vllm:num_requests_waiting{engine="0",model_name="bench"} 0.0
vllm:engine_sleep_state{engine="0",model_name="bench",sleep_state="awake"} 1.0
vllm:kv_cache_usage_perc{engine="0",model_name="bench"} 0.1
vllm:generation_tokens_total{engine="0",model_name="bench"} %d.0
vllm:cache_config_info{block_size="%d",enable_prefix_caching="True",engine="0",\
num_gpu_blocks="%d"} 1.0
"""
# Most of a real page's 60 KB is histograms.
_HISTOGRAMS = b"".join(
    b'vllm:request_prompt_tokens_bucket{engine="0",le="%d.0",model_name="bench"} 154.0\n' % bound
    for bound in range(720)
)


def generated(path: str, asked: Asked, keeps_kv: bool, prompt: bytes) -> bytes:
    """A prefiller's reply `keeps_kv`, and tells a decoder where to fetch it."""
    ids = reply_ids(asked.seed, asked.tokens)
    values: dict[bytes, object] = {
        b"id": asked.request_id,
        b"text": msgspec.json.encode("".join(map(text_of, ids))),
        b"ids": msgspec.json.encode(ids if asked.ids else None),
        b"prompt_ids": asked.prompt_ids(),
        b"prompt": prompt,
        b"prompt_tokens": asked.prompt_tokens,
        b"tokens": asked.tokens,
        b"usage": asked.usage_at(asked.tokens * asked.choices, CACHED),
        b"kv": _kv_params(asked) if keeps_kv else b"null",
    }
    choices = (_CHOICES.get(path, b"") % (values | {b"index": n}) for n in range(asked.choices))
    return _BODIES[path] % (values | {b"choices": b",".join(choices)})


def prompt_of(asked: Asked, tag: Tag | None, text: msgspec.Raw) -> bytes:
    """Return a response's `input_messages`, which repeat the prompt as text and as ids."""
    message = b'[{"message":%b,"tokens":%b,"type":"raw_message_tokens"}]'
    return message % (bytes(text), ids_with(tag, asked)) if asked.ids else b"null"


def rendering(asked: Asked, tag: Tag | None) -> bytes:
    fields = b'"token_ids":%b,"features":null,"model":"bench","reasoning_parser_kwargs":null'
    return b'{"request_id":"chatcmpl-%b",%b}' % (asked.request_id, fields % ids_with(tag, asked))


def ids_with(tag: Tag | None, asked: Asked) -> bytes:
    """A decoder gets these in place of the prompt, so they must carry its tag."""
    start = tag.as_ids() if tag else b"["
    rest = replace(asked, ids=True, prompt_tokens=asked.prompt_tokens - start.count(b","))
    return start + rest.prompt_ids()[1:]


def embeddings(request_id: bytes, inputs: int, tokens: int) -> bytes:
    one = b'{"index":%d,"object":"embedding","embedding":"%b"}'
    data = b",".join(one % (index, VECTOR) for index in range(inputs))
    return (
        b'{"id":"embd-%b","object":"list","created":1798173109,"model":"bench","data":[%b],'
        b'"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":0}}'
    ) % (request_id, data, tokens, tokens)


def metrics(running: int, tokens: int) -> bytes:
    return _GAUGES % (running, tokens, _BLOCK_TOKENS, _CACHE_BLOCKS) + _HISTOGRAMS


def _kv_params(asked: Asked) -> bytes:
    blocks = _block_ids(asked.prompt_tokens // _BLOCK_TOKENS + 1)
    return _KV_PARAMS % (blocks, asked.request_id, asked.prompt_tokens)


@functools.lru_cache(maxsize=256)
def _block_ids(count: int) -> bytes:
    return msgspec.json.encode(list(range(1000, 1000 + count)))
