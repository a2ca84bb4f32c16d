"""The replies of /v1/responses."""

import itertools
from collections.abc import Iterable, Iterator

from engine_sim.api.blocks import Block, Blocks, Change, blocks_of
from engine_sim.api.fields import Refusal
from engine_sim.api.shapes import Json, Shape, named_event, nulls
from engine_sim.api.validation import Job
from engine_sim.output import Output, Step

Event = tuple[str, Json]

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
_UNUSED = nulls(
    *("incomplete_details", "instructions", "metadata", "max_tool_calls", "previous_response_id"),
    *("prompt", "reasoning", "text", "top_logprobs", "usage", "user", "kv_transfer_params"),
    *("ec_transfer_params", "input_messages", "output_messages"),
)


class Responses(Shape):
    """Builds the replies and stream events of OpenAI's Responses API, as vLLM sends them."""

    def __init__(self, job: Job, outputs: list[Output]) -> None:
        super().__init__(job, outputs)
        [self._output] = outputs
        self._blocks = Blocks()
        self._numbers = itertools.count()

    def whole(self, kv_params: Json | None) -> Json:
        return self._ended(blocks_of(self._output.whole()), kv_params)

    def preamble(self) -> bytes:
        response = {"response": _response(self._job)}
        return self._numbered([("created", response), ("in_progress", response)])

    def step(self, index: int, step: Step) -> bytes:
        return self._numbered(_events(self._job, self._blocks.add(step.delta)))

    def closing(self) -> bytes:
        completed = ("completed", {"response": self._ended(self._blocks.all, None)})
        return self._numbered([*_events(self._job, self._blocks.close()), completed])

    def failure(self, refusal: Refusal) -> None:
        return None

    def _ended(self, blocks: list[Block], kv_params: Json | None) -> Json:
        job = self._job
        reply = _response(job) | {
            "output": [_item(job, block, is_done=True) for block in blocks],
            "usage": _usage(job, self._output),
            "kv_transfer_params": kv_params,
        }
        # vLLM reports an aborted reply as if it had ended normally.
        if job.cut_short_by or self._output.finish_reason != "length":
            return reply | {"status": "completed"}
        return reply | {
            "status": "incomplete",
            "incomplete_details": {"reason": "max_output_tokens"},
        }

    def _numbered(self, events: Iterable[Event]) -> bytes:
        return b"".join(
            named_event(f"response.{name}", **fields, sequence_number=next(self._numbers))
            for name, fields in events
        )


def _events(job: Job, changes: Iterable[Change]) -> Iterator[Event]:
    for change, block, text in changes:
        name, at = _TEXT_EVENTS[block.kind], {"output_index": block.index}
        has_parts = block.kind != "call"
        place: Json = {"content_index": 0} if has_parts else {}
        place |= {"item_id": _item_id(job, block), **at}
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if change == "open":
            yield "output_item.added", {"item": _item(job, block, is_done=False), **at}
            if has_parts:
                yield "content_part.added", place | {"part": _part(block) | logprobs}
        elif change == "grow":
            yield f"{name}.delta", place | {"delta": text} | logprobs
        else:
            if has_parts:
                yield f"{name}.done", place | {"text": block.text} | logprobs
                yield "content_part.done", place | {"part": _part(block)}
            else:
                yield f"{name}.done", place | {"arguments": block.text, "name": block.name}
            yield "output_item.done", {"item": _item(job, block, is_done=True), **at}


def _response(job: Job) -> Json:
    return _UNUSED | {
        "id": job.id,
        "created_at": job.created,
        "model": job.model,
        "object": "response",
        "output": [],
        "parallel_tool_calls": True,
        "temperature": 0.0,
        "tool_choice": "auto" if job.features.tools else "none",
        "tools": [],
        "top_p": 1.0,
        "background": False,
        "max_output_tokens": job.max_tokens,
        "service_tier": "auto",
        "status": "in_progress",
        "truncation": "disabled",
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        **job.echoed,
    }


def _item_id(job: Job, block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{job.id}" + (f"_{block.index}" if block.index else "")


def _item(job: Job, block: Block, is_done: bool) -> Json:
    parts = [_part(block)] if is_done else []
    item: Json = {"id": _item_id(job, block)}
    status = {"status": "completed" if is_done else "in_progress"}
    if block.kind == "text":
        fixed = {"role": "assistant", "type": "message", "phase": None}
        return item | {"content": parts} | status | fixed
    if block.kind == "reasoning":
        item |= {"summary": [], "type": "reasoning", "content": parts or None}
        return item | nulls("encrypted_content") | status
    call = {"arguments": block.text, "call_id": block.call_id, "name": block.name}
    return call | {"type": "function_call"} | item | nulls("async", "caller", "namespace") | status


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"text": block.text, "type": "reasoning_text"}
    return {"annotations": [], "text": block.text, "type": "output_text", "logprobs": None}


def _usage(job: Job, output: Output) -> Json:
    made = len(output.tokens)
    return {
        "input_tokens": job.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": job.cached_tokens,
            "cache_write_tokens": 0,
            "input_tokens_per_turn": [],
            "cached_tokens_per_turn": [],
        },
        "output_tokens": made,
        "output_tokens_details": {
            "reasoning_tokens": output.reasoning_tokens,
            "tool_output_tokens": 0,
            "output_tokens_per_turn": [],
            "tool_output_tokens_per_turn": [],
        },
        "total_tokens": job.prompt_tokens + made,
    }
