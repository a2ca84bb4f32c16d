"""SGLang's replies on /v1/messages."""

import uuid
from collections.abc import Iterable

from engine_sim.api.blocks import Blocks, Change, blocks_of
from engine_sim.api.fields import Refusal, Route
from engine_sim.api.messages import DELTAS, content_block
from engine_sim.api.shapes import Json, Shape, named_event
from engine_sim.api.validation import Job
from engine_sim.output import Output, Step
from engine_sim.sglang.errors import error_body

# An abort and a stop string both pass for the end of a turn.
_STOP_REASONS: dict[str | None, str] = {"length": "max_tokens", "tool_calls": "tool_use"}


class Messages(Shape):
    """Builds the replies and stream events of Anthropic's Messages API, as SGLang sends them."""

    def __init__(self, job: Job, outputs: list[Output]) -> None:
        super().__init__(job, outputs)
        [self._output] = outputs
        self._blocks = Blocks()
        self._has_started = False

    def whole(self, kv_params: Json | None) -> Json:
        content = [content_block(one, one.text) for one in blocks_of(self._output.whole())]
        message = self._message(len(self._output.tokens)) | self._stop()
        return message | {"content": content or [{"type": "text", "text": ""}]}

    def step(self, index: int, step: Step) -> bytes:
        return self._start() + _events(self._blocks.add(step.delta))

    def closing(self) -> bytes:
        usage = {"output_tokens": len(self._output.tokens)}
        ending = named_event("message_delta", delta=self._stop(), usage=usage)
        return _events(self._blocks.close()) + ending + named_event("message_stop")

    def failure(self, refusal: Refusal) -> bytes:
        error = named_event("error", error=error_body(Route.MESSAGES.value, refusal)["error"])
        return self._start() + _events(self._blocks.close()) + error + named_event("message_stop")

    def _start(self) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        return named_event("message_start", message=self._message(0))

    def _message(self, made: int) -> Json:
        job = self._job
        usage = {"input_tokens": job.prompt_tokens - job.cached_tokens, "output_tokens": made}
        usage |= {"cache_read_input_tokens": job.cached_tokens} if job.cached_tokens else {}
        message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        return message | {"content": [], "model": job.model, "usage": usage}

    def _stop(self) -> Json:
        return {"stop_reason": _STOP_REASONS.get(self._output.chat_finish_reason(), "end_turn")}


def _events(changes: Iterable[Change]) -> bytes:
    events = []
    for change, block, text in changes:
        kind, key = DELTAS[block.kind]
        fields: Json = {"index": block.index}
        if change == "open":
            fields["content_block"] = content_block(block, "")
        elif change == "grow":
            fields["delta"] = {"type": kind, key: text}
        name = {"open": "start", "grow": "delta", "close": "stop"}[change]
        events.append(named_event(f"content_block_{name}", **fields))
    return b"".join(events)
