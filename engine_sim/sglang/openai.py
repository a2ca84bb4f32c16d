"""SGLang's replies on completions and chat."""

from collections.abc import Iterator

from engine_sim.api.fields import Refusal
from engine_sim.api.openai import counts
from engine_sim.api.shapes import Json, Shape, event, nulls
from engine_sim.output import Step
from engine_sim.parsers.delta import CallPiece, Delta
from engine_sim.sglang.errors import error_event
from engine_sim.sglang.output import SglangOutput
from engine_sim.sglang.request import Call

DONE = b"data: [DONE]\n\n"


class Completions(Shape):
    """Builds the replies and stream events of completions."""

    _WHOLE = _CHUNK = "text_completion"

    def __init__(self, call: Call, outputs: list[SglangOutput]) -> None:
        super().__init__(call.job, list(outputs))
        self._call = call
        self._choices = outputs
        self._begun: set[int] = set()

    def whole(self, kv_params: Json | None) -> Json:
        choices = list(map(self._whole_choice, range(len(self._choices))))
        reply = self._envelope(self._WHOLE) | {"choices": choices, "usage": self._usage()}
        return reply | {"metadata": weight_versions(len(self._choices[0].tokens))} | self._sglext()

    def step(self, index: int, step: Step) -> bytes:
        if step.delta is None:
            return b""
        choice = {"index": index, "text": step.delta.content} | self._ending(index)
        if self._job.return_token_ids:
            choice["token_ids"] = step.tokens
            if index not in self._begun:
                choice["prompt_token_ids"] = self._job.prompt_of(index)
        self._begun.add(index)
        usage = self._usage(index) if self._job.continuous_usage else None
        return self._event([choice], usage=usage)

    def closing(self) -> bytes:
        return self._totals() + DONE

    def failure(self, refusal: Refusal) -> bytes:
        return error_event(refusal) + self._totals() + DONE

    def _whole_choice(self, index: int) -> Json:
        output = self._choices[index]
        choice = {"index": index, "text": output.text} | self._ending(index)
        ids = {"token_ids": output.tokens, "prompt_token_ids": self._job.prompt_of(index)}
        return choice | (ids if self._job.return_token_ids else {})

    def _ending(self, index: int) -> Json:
        output = self._choices[index]
        reason = output.chat_finish_reason()
        return {"logprobs": None, "finish_reason": reason, "matched_stop": output.matched_stop}

    def _sglext(self) -> Json:
        ids = {"input": self._job.prompts[0], "output": [one.tokens for one in self._choices]}
        asked = {f"{side}_ids": ids[side] for side in self._call.ids_in_sglext}
        return {"sglext": asked} if asked else {}

    def _totals(self) -> bytes:
        return self._event([], usage=self._usage()) if self._job.include_usage else b""

    def _usage(self, index: int | None = None) -> Json:
        job = self._job
        outputs = self._choices if index is None else [self._choices[index]]
        prompt = job.prompt_tokens if index is None else len(job.prompt_of(index))
        reasoned = {"reasoning_tokens": sum(output.reasoning_tokens for output in outputs)}
        return counts(prompt, sum(len(output.tokens) for output in outputs)) | {
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
            **reasoned,
            "completion_tokens_details": reasoned,
        }

    def _event(self, choices: list[Json], **rest: object) -> bytes:
        return event(self._envelope(self._CHUNK) | {"choices": choices} | rest)

    def _envelope(self, kind: str) -> Json:
        job = self._job
        return {"id": job.id, "object": kind, "created": job.created, "model": job.model}


class Chat(Completions):
    """Builds a chat's replies. Every finish reason has an event of its own, after all the text."""

    _WHOLE, _CHUNK = "chat.completion", "chat.completion.chunk"

    def step(self, index: int, step: Step) -> bytes:
        events = []
        if index not in self._begun:
            self._begun.add(index)
            role = {"reasoning_content": None, "role": "assistant", "content": ""}
            events.append(self._delta_event(index, role))
        usage = {"usage": self._usage(index)} if self._job.continuous_usage else {}
        events += (self._delta_event(index, one, **usage) for one in self._deltas(step.delta))
        return b"".join(events)

    def closing(self) -> bytes:
        events = [
            self._event([{"index": index, "delta": nulls("reasoning_content")} | ending])
            for index, ending in enumerate(map(self._ending, range(len(self._choices))))
        ]
        if sglext := self._sglext():
            events.append(self._event([], usage=None, **sglext))
        return b"".join(events) + super().closing()

    def _deltas(self, delta: Delta | None) -> Iterator[Json]:
        if delta is None:
            return
        if delta.reasoning:
            yield {"reasoning_content": delta.reasoning}
        # What has passed the parser of tool calls is written with all its null keys.
        blank = nulls("role", "content", "reasoning_content")
        if delta.content:
            others = blank if self._job.features.tools else nulls("reasoning_content")
            yield others | {"content": delta.content}
        for piece in delta.calls:
            yield blank | {"tool_calls": [_call(piece)]}

    def _delta_event(self, index: int, delta: Json, **rest: object) -> bytes:
        unfinished = nulls("logprobs", "finish_reason", "matched_stop")
        return self._event([{"index": index, "delta": delta} | unfinished], **rest)

    def _whole_choice(self, index: int) -> Json:
        output = self._choices[index]
        whole = output.whole()
        message: Json = {"role": "assistant", "content": whole.content or ""}
        message["reasoning_content"] = whole.reasoning
        if whole.calls:
            message["tool_calls"] = list(map(_call, whole.calls))
        choice = {"index": index, "message": message} | self._ending(index)
        ids = {"prompt_token_ids": self._job.prompt_of(index), "response_token_ids": output.tokens}
        return choice | (ids if self._job.return_token_ids else {})


def weight_versions(tokens: int) -> Json:
    spans = [{"version": "default", "start": 0, "end": tokens}]
    return {"weight_version": "default", "weight_versions": spans}


def _call(piece: CallPiece) -> Json:
    function = {"name": piece.name, "arguments": piece.arguments or ""}
    return {"id": piece.id, "index": piece.index, "type": "function", "function": function}
