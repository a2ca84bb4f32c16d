"""What the engine reads of a request's body, for either family."""

import msgspec

from benchmarks.relay import shapes
from benchmarks.relay.events import Asked

BYTES_PER_TOKEN = 4
_NONE = msgspec.Raw(b"")


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _KvParams(msgspec.Struct):
    do_remote_decode: bool = False
    prompt_token_ids: msgspec.Raw = _NONE


class Body(msgspec.Struct):
    """The fields of a request that decide its reply."""

    prompt: msgspec.Raw = _NONE
    messages: msgspec.Raw = _NONE
    input: msgspec.Raw = _NONE
    tools: msgspec.Raw = _NONE
    tokens: list[int] = []
    max_tokens: int = 16
    max_output_tokens: int | None = None
    n: int = 1
    stream: bool = False
    stream_options: _StreamOptions | None = None
    return_token_ids: bool = False
    enable_response_messages: bool = False
    kv_transfer_params: _KvParams | None = None
    # Only SGLang has these.
    rid: str = ""
    bootstrap_room: int | None = None
    return_input_ids_in_sglext: bool = False
    return_output_ids_in_sglext: bool = False

    def given_ids(self) -> bytes:
        if bytes(memoryview(self.prompt)[:1]) == b"[":
            return bytes(self.prompt)
        return bytes(self.kv_transfer_params.prompt_token_ids) if self.kv_transfer_params else b""

    def asked(self, request_id: bytes, tag: shapes.Tag | None) -> Asked:
        tokens = self.max_output_tokens or self.max_tokens
        options = self.stream_options or _StreamOptions()
        # A resumed request asks only for what is left of the reply.
        done = tag.tokens - tokens if tag and self.stream else 0
        given_ids = self.given_ids()
        size = sum(map(len, (self.prompt, self.messages, self.input, self.tools)))
        return Asked(
            request_id=request_id,
            seed=tag.seed + done if tag else 0,
            prompt_tokens=1 + (given_ids.count(b",") if given_ids else size // BYTES_PER_TOKEN),
            given_ids=given_ids,
            tokens=tokens,
            ids=self.return_token_ids or self.enable_response_messages,
            usage=options.include_usage,
            continuous_usage=options.continuous_usage_stats,
            choices=self.n,
            is_resumed=done > 0,
        )


BODY = msgspec.json.Decoder(Body)
