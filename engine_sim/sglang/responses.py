"""SGLang's replies on /v1/responses. Its items are vLLM's, but the object around them is not."""

from collections.abc import Iterable

from engine_sim.api import responses
from engine_sim.api.blocks import Block
from engine_sim.api.fields import Refusal
from engine_sim.api.responses import Event
from engine_sim.api.shapes import Json, event, nulls
from engine_sim.output import Output
from engine_sim.sglang.request import Call

_STATUSES: dict[str | None, str] = {"length": "incomplete", "abort": "failed"}


class Responses(responses.Responses):
    """Builds the replies and stream events of OpenAI's Responses API, as SGLang sends them."""

    def __init__(self, call: Call, outputs: list[Output]) -> None:
        super().__init__(call.job, outputs)
        self._asked = call.body

    def preamble(self) -> bytes:
        response = {"response": self._response()}
        return self._numbered([("created", response), ("in_progress", response)])

    def closing(self) -> bytes:
        return self._last_events(self._ended(self._blocks.all, None))

    def failure(self, refusal: Refusal) -> bytes:
        return self._last_events(self._ended(self._blocks.all, None) | _failed(str(refusal)))

    def _last_events(self, response: Json) -> bytes:
        last = (response["status"], {"response": response})
        return self._numbered([*self._events(self._blocks.close(), "completed"), last])

    def _ended(self, blocks: list[Block], kv_params: Json | None) -> Json:
        job, output = self._job, self._output
        status = _STATUSES.get(output.finish_reason, "completed")
        usage = {
            "input_tokens": job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": job.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(output.tokens),
            "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
            "total_tokens": job.prompt_tokens + len(output.tokens),
        }
        items = list(map(_phased, super()._ended(blocks, None)["output"]))
        reply = self._response() | {"output": items, "status": status, "usage": usage}
        reply["text"] = self._asked.get("text") or {"format": {"type": "text"}}
        if status == "incomplete":
            reply["incomplete_details"] = {"reason": "max_output_tokens"}
        return reply | (_failed("Aborted") if status == "failed" else {})

    def _response(self) -> Json:
        job = self._job
        defaults: Json = {
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            **nulls("error", "incomplete_details", "instructions", "max_output_tokens"),
            "previous_response_id": None,
            "reasoning": nulls("effort", "summary"),
            "store": True,
            **nulls("temperature", "text", "top_p"),
            "truncation": "disabled",
            "user": None,
            "metadata": {},
        }
        echoed = {name: self._asked.get(name, default) for name, default in defaults.items()}
        for name in ("temperature", "top_p"):
            if isinstance(number := echoed[name], int):
                echoed[name] = float(number)
        head = {"id": job.id, "object": "response", "created_at": job.created, "model": job.model}
        return head | {"output": [], "status": "in_progress", "usage": None} | echoed

    def _numbered(self, events: Iterable[Event]) -> bytes:
        written = []
        for name, fields in events:
            kind = f"response.{name}"
            payload = {"type": kind, **fields, "sequence_number": next(self._numbers)}
            if "item" in payload:
                payload["item"] = _phased(fields["item"])
            if "logprobs" in fields.get("part", ()):
                payload["part"] = fields["part"] | nulls("logprobs")
            # Only the events about the whole response have their `type` first.
            payload = payload if "response" in payload else dict(sorted(payload.items()))
            written.append(b"event: %b\n%b" % (kind.encode(), event(payload)))
        return b"".join(written)


def _phased(item: Json) -> Json:
    if item["type"] != "message":
        return item
    keys = ("id", "content", "role", "status", "type")
    return {key: item[key] for key in keys} | {"phase": "final_answer"}


def _failed(message: str) -> Json:
    return {"status": "failed", "error": {"code": "server_error", "message": message}}
