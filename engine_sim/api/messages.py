"""The replies of /v1/messages."""

import json
import uuid
from collections.abc import Iterable

from engine_sim.api.blocks import Block, Blocks, Change, blocks_of
from engine_sim.api.fields import Refusal
from engine_sim.api.shapes import Json, Shape, named_event, nulls
from engine_sim.api.validation import Job
from engine_sim.output import Output, Step

DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(Shape):
    """Builds the replies and stream events of Anthropic's Messages API, as vLLM sends them."""

    def __init__(self, job: Job, outputs: list[Output]) -> None:
        super().__init__(job, outputs)
        [self._output] = outputs
        self._blocks = Blocks(holds_text=job.version.serves_agents)
        self._has_started = False

    def whole(self, kv_params: Json | None) -> Json:
        blocks = blocks_of(self._output.whole())
        reply = _message(self._job) | {"content": list(map(_whole_block, blocks))}
        # The only sign that vLLM aborted a reply is that `stop_reason` is missing.
        reply |= {name: value for name, value in self._stop(blocks).items() if value}
        reply["usage"] = self._usage()
        return reply | ({"kv_transfer_params": kv_params} if kv_params else {})

    def step(self, index: int, step: Step) -> bytes:
        return self._start() + _events(self._blocks.add(step.delta))

    def closing(self) -> bytes:
        return (
            self._start()
            + _events(self._blocks.close())
            + named_event("message_delta", delta=self._stop(self._blocks.all), usage=self._usage())
            + named_event("message_stop")
        )

    def failure(self, refusal: Refusal) -> bytes:
        return named_event("error", error={"type": "api_error", "message": str(refusal)})

    def _start(self) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        message = _message(self._job) | nulls("stop_reason", "stop_sequence")
        message["usage"] = {"input_tokens": self._job.prompt_tokens, "output_tokens": 0}
        return named_event("message_start", message=message)

    def _stop(self, blocks: list[Block]) -> Json:
        if self._job.cut_short_by:
            return nulls("stop_reason", "stop_sequence")
        calls, stop = [block for block in blocks if block.call_id], self._output.stop_reason
        if self._output.finish_reason == "length":
            reason = "max_tokens"
        elif calls and self._job.version.serves_agents and _arguments(calls[-1].text) is not None:
            reason, stop = "tool_use", None
        elif stop:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        return {
            "input_tokens": self._job.prompt_tokens - self._job.cached_tokens,
            "output_tokens": len(self._output.tokens),
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self._job.cached_tokens,
        }


def error_body(refusal: Refusal) -> Json:
    return {"type": "error", "error": {"type": refusal.kind, "message": str(refusal)}}


def _message(job: Job) -> Json:
    return {"id": job.id, "type": "message", "role": "assistant", "content": [], "model": job.model}


def _events(changes: Iterable[Change]) -> bytes:
    events = []
    for change, block, text in changes:
        if change == "open":
            events.append(_block_event("start", block, content_block=content_block(block, "")))
        elif change == "grow":
            kind, name = DELTAS[block.kind]
            events.append(_block_event("delta", block, delta={"type": kind, name: text}))
        else:
            if block.kind == "reasoning":
                signature = {"type": "signature_delta", "signature": uuid.uuid4().hex}
                events.append(_block_event("delta", block, delta=signature))
            events.append(_block_event("stop", block))
    return b"".join(events)


def _block_event(name: str, block: Block, **fields: object) -> bytes:
    return named_event(f"content_block_{name}", **fields, index=block.index)


def content_block(block: Block, text: str) -> Json:
    if block.kind == "call":
        arguments = _arguments(text) or {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    name = DELTAS[block.kind][1]
    return {"type": name, name: text}


def _arguments(text: str) -> object:
    """Return a call's arguments, or None if they are not whole."""
    try:
        return json.loads(text)
    except ValueError:
        return None


def _whole_block(block: Block) -> Json:
    signature = {"signature": uuid.uuid4().hex} if block.kind == "reasoning" else {}
    return content_block(block, block.text) | signature
