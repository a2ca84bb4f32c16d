"""The bodies that SGLang 1.0 does not stream, with the fields and sizes of captures."""

import msgspec

from benchmarks.relay import replies
from benchmarks.relay.events import Asked, reply_ids, text_of
from benchmarks.relay.sglang_events import output_ids, usage_at
from benchmarks.relay.shapes import CHAT, COMPLETIONS, MESSAGES

MODELS = replies.MODELS.replace(b'"vllm"', b'"sglang"')
NO_ROOM = (
    b'{"object":"error","message":"Invalid request: Disaggregated request received without '
    b'bootstrap room id.","type":"BadRequestError","param":null,"code":400}'
)

_START = b'{"id":"%(id)b","object":"%(kind)b","created":1798861685,"model":"bench","choices":'
_END = (
    b',"logprobs":null,"finish_reason":"length","matched_stop":null%(ids)b}]%(usage)b,"metadata":'
    b'{"weight_version":"default","weight_versions":[{"version":"default","start":0,'
    b'"end":%(tokens)d}]}}'
)
_BODIES = {
    COMPLETIONS: _START + b'[{"index":0,"text":%(text)b' + _END,
    CHAT: (
        _START + b'[{"index":0,"message":{"role":"assistant","content":%(text)b,'
        b'"reasoning_content":null}' + _END
    ),
    MESSAGES: (
        b'{"id":"msg_%(id)b","type":"message","role":"assistant","content":[{"type":"text",'
        b'"text":%(text)b}],"model":"bench","stop_reason":"max_tokens",'
        b'"usage":{"input_tokens":%(prompt_tokens)d,"output_tokens":%(tokens)d}}'
    ),
}
_SETTINGS = (
    b'{"version":"1.0.1","model_path":"bench","served_model_name":"bench","is_generation":true,'
    b'"disaggregation_mode":"%b","disaggregation_bootstrap_port":%d,"dp_size":1,"tp_size":1,'
    b'"enable_cache_report":true,"reasoning_parser":null%b}'
)
_LOADS = (
    b'{"timestamp":"2027-01-02T03:47:49.833968+00:00","version":"1.0.1","num_accelerators":1,'
    b'"process_start_time":1798861528.9,"loads":[{"dp_rank":0,"num_running_reqs":%d,'
    b'"num_waiting_reqs":0,"num_waiting_uncached_tokens":0,"num_used_tokens":0,'
    b'"num_total_tokens":0,"max_total_num_tokens":%d,"max_running_requests":4096,'
    b'"token_usage":0.1,"gen_throughput":0.0,"cache_hit_rate":0.0,"utilization":0.0,'
    b'"decode_moments":[%d.0,58.0,14955376.0,58.0,14955376.0,58.0],'
    b'"disaggregation":{"mode":"%b","decode_transfer_queue_reqs":0}%b}]}'
)
# These bring each page to a real one's size, 42 KB and 1.5 KB.
_OTHER_SETTINGS, _OTHER_LOADS = (
    b"".join(b',"unread_field_%04d":0' % number for number in range(count)) for count in (1900, 45)
)


def generated(path: str, asked: Asked) -> bytes:
    name = b"response_token_ids" if path == CHAT else b"token_ids"
    ids = b',"%b":%b,"prompt_token_ids":%b' % (name, output_ids(asked), asked.prompt_ids())
    return _BODIES[path] % {
        b"id": asked.request_id,
        b"kind": b"chat.completion" if path == CHAT else b"text_completion",
        b"text": msgspec.json.encode("".join(map(text_of, reply_ids(asked.seed, asked.tokens)))),
        b"ids": ids if asked.ids else b"",
        b"usage": usage_at(asked, asked.tokens),
        b"prompt_tokens": asked.prompt_tokens,
        b"tokens": asked.tokens,
    }


def settings(role: bytes, bootstrap_port: int) -> bytes:
    return _SETTINGS % (role, bootstrap_port, _OTHER_SETTINGS)


def loads(role: bytes, running: int, tokens: int) -> bytes:
    return _LOADS % (running, replies.CONTEXT, tokens, role, _OTHER_LOADS)
