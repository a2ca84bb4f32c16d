"""The replies of /v1/responses."""

from engine_sim.api.shapes import Json, named_event, nulls
from engine_sim.api.validation import Job, Refusal
from engine_sim.language import detokenize

_EVENTS_BEFORE_TOKENS = 4
_UNUSED = nulls(
    *("incomplete_details", "instructions", "metadata", "max_tool_calls", "previous_response_id"),
    *("prompt", "reasoning", "text", "top_logprobs", "usage", "user", "kv_transfer_params"),
    *("ec_transfer_params", "input_messages", "output_messages"),
)


class Responses:
    """Builds the replies and stream events of OpenAI's Responses API, as vLLM sends them."""

    def whole(self, job: Job, outputs: list[list[int]], kv_params: Json | None) -> Json:
        reply = _response(job) | {
            "output": [_item(job, "completed", [_part(outputs[0])])] if outputs[0] else [],
            "usage": _usage(job, len(outputs[0])),
            "kv_transfer_params": kv_params,
        }
        # vLLM reports an aborted reply as if it had ended normally.
        if job.cut_short_by:
            return reply | {"status": "completed"}
        return reply | {
            "status": "incomplete",
            "incomplete_details": {"reason": "max_output_tokens"},
        }

    def preamble(self, job: Job) -> bytes:
        return _numbered(
            0,
            ("created", {"response": _response(job)}),
            ("in_progress", {"response": _response(job)}),
        )

    def token(self, job: Job, outputs: list[list[int]], index: int) -> bytes:
        tokens, opening = outputs[0], b""
        if len(tokens) == 1:
            item = _item(job, "in_progress", [])
            opening = _numbered(
                2,
                ("output_item.added", {"item": item, "output_index": 0}),
                ("content_part.added", _place(job) | {"part": _part([]) | {"logprobs": []}}),
            )
        delta = _place(job) | {"delta": detokenize(tokens[-1:]), "logprobs": []}
        number = _EVENTS_BEFORE_TOKENS + len(tokens) - 1
        return opening + _numbered(number, ("output_text.delta", delta))

    def closing(self, job: Job, outputs: list[list[int]]) -> bytes:
        completed = ("completed", {"response": self.whole(job, outputs, None)})
        if not outputs[0]:
            return _numbered(2, completed)
        part = _part(outputs[0])
        return _numbered(
            _EVENTS_BEFORE_TOKENS + len(outputs[0]),
            ("output_text.done", _place(job) | {"text": part["text"], "logprobs": []}),
            ("content_part.done", _place(job) | {"part": part}),
            ("output_item.done", {"item": _item(job, "completed", [part]), "output_index": 0}),
            completed,
        )

    def failure(self, job: Job, outputs: list[list[int]], refusal: Refusal) -> None:
        return None


def _numbered(first: int, *events: tuple[str, Json]) -> bytes:
    return b"".join(
        named_event(f"response.{name}", **fields, sequence_number=number)
        for number, (name, fields) in enumerate(events, first)
    )


def _response(job: Job) -> Json:
    return _UNUSED | {
        "id": job.id,
        "created_at": job.created,
        "model": job.model,
        "object": "response",
        "output": [],
        "parallel_tool_calls": True,
        "temperature": 0.0,
        "tool_choice": "none",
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


def _item(job: Job, status: str, content: list[Json]) -> Json:
    fixed = {"role": "assistant", "type": "message", "phase": None}
    return {"id": f"msg_{job.id}", "content": content, "status": status, **fixed}


def _part(tokens: list[int]) -> Json:
    return {"annotations": [], "text": detokenize(tokens), "type": "output_text", "logprobs": None}


def _place(job: Job) -> Json:
    return {"content_index": 0, "item_id": f"msg_{job.id}", "output_index": 0}


def _usage(job: Job, made: int) -> Json:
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
            "reasoning_tokens": 0,
            "tool_output_tokens": 0,
            "output_tokens_per_turn": [],
            "tool_output_tokens_per_turn": [],
        },
        "total_tokens": job.prompt_tokens + made,
    }
