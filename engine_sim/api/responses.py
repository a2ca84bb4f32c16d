"""The replies of /v1/responses."""

import itertools
from collections.abc import Iterable, Iterator

from engine_sim.api.blocks import Block, Blocks, Change, blocks_of
from engine_sim.api.custom_input import input_so_far, whole_input
from engine_sim.api.fields import Refusal
from engine_sim.api.responses_tools import Callee
from engine_sim.api.shapes import Json, Shape, named_event, nulls
from engine_sim.api.validation import Job
from engine_sim.language import detokenize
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
        self._blocks = Blocks(keeps_empty=True)
        self._numbers = itertools.count()
        self._input_shown = ""  # of the open call to a custom tool

    def whole(self, kv_params: Json | None) -> Json:
        return self._ended(blocks_of(self._output.whole()), kv_params)

    def preamble(self) -> bytes:
        response = {"response": _response(self._job)}
        return self._numbered([("created", response), ("in_progress", response)])

    def step(self, index: int, step: Step) -> bytes:
        return self._numbered(self._events(self._blocks.add(step.delta), "completed"))

    def closing(self) -> bytes:
        status = self._last_status()
        last = (status, {"response": self._ended(self._blocks.all, None)})
        return self._numbered([*self._events(self._blocks.close(), status), last])

    def failure(self, refusal: Refusal) -> bytes | None:
        return None

    def _reached_limit(self) -> bool:
        # vLLM reports an aborted reply as if it had ended normally.
        return self._output.finish_reason == "length" and not self._job.cut_short_by

    def _last_status(self) -> str:
        """Return the status of the last item, which also names a stream's last event."""
        is_marked = self._job.version.marks_incomplete and self._reached_limit()
        return "incomplete" if is_marked else "completed"

    def _ended(self, blocks: list[Block], kv_params: Json | None) -> Json:
        job = self._job
        items = [_item(job, block, "completed") for block in blocks[:-1]]
        items += [_item(job, block, self._last_status()) for block in blocks[-1:]]
        reply = _response(job) | {
            "output": items,
            "usage": _usage(job, self._output),
            "kv_transfer_params": kv_params,
        }
        if job.shows_messages:
            [prompt], output = job.prompts, self._output
            reply["input_messages"] = _raw_messages(job, "user", detokenize(prompt), prompt)
            reply["output_messages"] = _raw_messages(job, "assistant", output.text, output.tokens)
        if not self._reached_limit():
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

    def _events(self, changes: Iterable[Change], status: str) -> Iterator[Event]:
        job = self._job
        for change, block, text in changes:
            at = {"output_index": block.index}
            place = {"item_id": _item_id(job, block), **at}
            if change == "open":
                self._input_shown = ""
                yield "output_item.added", {"item": _item(job, block, "in_progress"), **at}
            if _callee(job, block).is_custom:
                yield from self._custom_events((change, block, text), place)
            else:
                yield from _text_events(job, (change, block, text), place)
            if change == "close":
                yield "output_item.done", {"item": _item(job, block, status), **at}

    def _custom_events(self, change: Change, place: Json) -> Iterator[Event]:
        is_done, arguments = change[0] == "close", change[1].text
        text = whole_input(arguments) if is_done else input_so_far(arguments)
        if text != self._input_shown:
            delta, self._input_shown = text.removeprefix(self._input_shown), text
            yield "custom_tool_call_input.delta", place | {"delta": delta}
        if is_done:
            yield "custom_tool_call_input.done", place | {"input": text}


def _text_events(job: Job, change: Change, place: Json) -> Iterator[Event]:
    kind, block, text = change
    name, has_parts = _TEXT_EVENTS[block.kind], block.kind != "call"
    place = {"content_index": 0} | place if has_parts else place
    logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
    if kind == "grow":
        yield f"{name}.delta", place | {"delta": text} | logprobs
    elif kind == "open":
        if has_parts:
            yield "content_part.added", place | {"part": _part(block) | logprobs}
    elif has_parts:
        yield f"{name}.done", place | {"text": block.text} | logprobs
        yield "content_part.done", place | {"part": _part(block)}
    else:
        yield f"{name}.done", place | {"arguments": block.text, "name": _callee(job, block).name}


def _raw_messages(job: Job, role: str, text: str, tokens: list[int]) -> list[Json] | None:
    if not tokens:
        return None
    if job.features.parser == "harmony":
        return [{"role": role, "name": None, "content": [{"type": "text", "text": text}]}]
    return [{"message": text, "tokens": tokens, "type": "raw_message_tokens"}]


def _callee(job: Job, block: Block) -> Callee:
    unknown = Callee(block.name)
    return unknown if block.name is None else job.callees.get(block.name, unknown)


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
    prefix = "ctc" if _callee(job, block).is_custom else _ID_PREFIXES[block.kind]
    return f"{prefix}_{job.id}" + (f"_{block.index}" if block.index else "")


def _item(job: Job, block: Block, state: str) -> Json:
    parts = [] if state == "in_progress" else [_part(block)]
    item: Json = {"id": _item_id(job, block)}
    status = {"status": state}
    if block.kind == "text":
        fixed = {"role": "assistant", "type": "message", "phase": None}
        return item | {"content": parts} | status | fixed
    if block.kind == "reasoning":
        item |= {"summary": [], "type": "reasoning", "content": parts or None}
        return item | nulls("encrypted_content") | status
    callee = _callee(job, block)
    call = {"call_id": block.call_id, "name": callee.name}
    rest = item | nulls("async", "caller") | {"namespace": callee.namespace}
    if callee.is_custom:
        return call | {"input": whole_input(block.text), "type": "custom_tool_call"} | rest
    return {"arguments": block.text} | call | {"type": "function_call"} | rest | status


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
