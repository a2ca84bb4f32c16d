"""The replies of /v1/messages."""

from engine_sim.api.shapes import Json, named_event, nulls
from engine_sim.api.validation import Job, Refusal
from engine_sim.language import detokenize


class Messages:
    """Builds the replies and stream events of Anthropic's Messages API, as vLLM sends them."""

    def whole(self, job: Job, outputs: list[list[int]], kv_params: Json | None) -> Json:
        reply = _message(job)
        if outputs[0]:
            reply["content"] = [{"type": "text", "text": detokenize(outputs[0])}]
        # The only sign that vLLM aborted a reply is that `stop_reason` is missing.
        if not job.cut_short_by:
            reply["stop_reason"] = "max_tokens"
        reply["usage"] = _usage(job, len(outputs[0]))
        return reply | ({"kv_transfer_params": kv_params} if kv_params else {})

    def preamble(self, job: Job) -> bytes:
        return b""

    def token(self, job: Job, outputs: list[list[int]], index: int) -> bytes:
        opening = b""
        if len(outputs[0]) == 1:
            block = {"type": "text", "text": ""}
            opening = _start(job)
            opening += named_event("content_block_start", content_block=block, index=0)
        delta = {"type": "text_delta", "text": detokenize(outputs[0][-1:])}
        return opening + named_event("content_block_delta", delta=delta, index=0)

    def closing(self, job: Job, outputs: list[list[int]]) -> bytes:
        delta = {"stop_reason": None if job.cut_short_by else "max_tokens", "stop_sequence": None}
        return (
            (named_event("content_block_stop", index=0) if outputs[0] else _start(job))
            + named_event("message_delta", delta=delta, usage=_usage(job, len(outputs[0])))
            + named_event("message_stop")
        )

    def failure(self, job: Job, outputs: list[list[int]], refusal: Refusal) -> bytes:
        return named_event("error", error={"type": "api_error", "message": str(refusal)})


def error_body(refusal: Refusal) -> Json:
    return {"type": "error", "error": {"type": refusal.kind, "message": str(refusal)}}


def _message(job: Job) -> Json:
    return {"id": job.id, "type": "message", "role": "assistant", "content": [], "model": job.model}


def _start(job: Job) -> bytes:
    message = _message(job) | nulls("stop_reason", "stop_sequence")
    message["usage"] = {"input_tokens": job.prompt_tokens, "output_tokens": 0}
    return named_event("message_start", message=message)


def _usage(job: Job, made: int) -> Json:
    return {
        "input_tokens": job.prompt_tokens - job.cached_tokens,
        "output_tokens": made,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": job.cached_tokens,
    }
