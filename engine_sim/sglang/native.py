"""The replies of /generate, SGLang's own route."""

from engine_sim.api.fields import Refusal
from engine_sim.api.shapes import Json, Shape, event
from engine_sim.config import Config
from engine_sim.output import Step
from engine_sim.sglang.errors import Rejected
from engine_sim.sglang.logprobs import logprobs
from engine_sim.sglang.openai import DONE, weight_versions
from engine_sim.sglang.output import SglangOutput
from engine_sim.sglang.request import Call


class Native(Shape):
    """Builds the replies of /generate. Unless `is_incremental`, each event repeats all so far."""

    def __init__(self, call: Call, outputs: list[SglangOutput], config: Config) -> None:
        super().__init__(call.job, list(outputs))
        self._call = call
        self._choices = outputs
        self._is_incremental = config.incremental_streaming_output
        self._is_decoder = config.disaggregation_mode == "decode"
        self._is_list = call.is_batch or call.job.n > 1

    def whole(self, kv_params: Json | None) -> Json | list[Json]:
        results = [
            self._result(index, self._ending(one)) for index, one in enumerate(self._choices)
        ]
        return results if self._is_list else results[0]

    def step(self, index: int, step: Step) -> bytes:
        if step.delta is None:
            return b""
        return self._event(index, step, self._ending(self._choices[index]))

    def closing(self) -> bytes:
        return DONE

    def failure(self, refusal: Refusal) -> bytes:
        message, status = str(refusal), refusal.status
        if isinstance(refusal, Rejected):
            error = {"message": message, "type": "invalid_request_error", "code": status}
            return event({"error": error | {"retryable": False}}) + DONE
        # The scheduler's failures have no `error` key. They look like a last token's event.
        ending = _aborted(message, status)
        unfinished = (index for index, one in enumerate(self._choices) if not one.finish_reason)
        return b"".join(self._event(index, Step([], None), ending) for index in unfinished) + DONE

    def _event(self, index: int, step: Step, ending: Json | None) -> bytes:
        sent = len(self._choices[index].tokens) - len(step.tokens)
        result = self._result(index, ending, sent if self._is_incremental else 0)
        if self._is_incremental:
            result |= {"text": step.delta.content if step.delta else "", "output_ids": step.tokens}
        return event(result | ({"index": index} if self._is_list else {}))

    def _result(self, index: int, ending: Json | None, start: int = 0) -> Json:
        job, output = self._job, self._choices[index]
        about = {
            "id": self._call.rids[index // job.n],
            "finish_reason": ending,
            "prompt_tokens": len(job.prompt_of(index)),
            "weight_version": "default",
            "num_retractions": 0,
            **logprobs(
                self._call.body, job.prompt_of(index), output.tokens, start, self._is_decoder
            ),
            "reasoning_tokens": 0,
            "completion_tokens": len(output.tokens),
            # The simulator knows only the sum for a list of prompts.
            "cached_tokens": 0 if index else job.cached_tokens,
            **(weight_versions(len(output.tokens)) if ending else {}),
            "dp_rank": self._call.steering.routed_dp_rank,
        }
        return {"text": output.text, "output_ids": output.tokens, "meta_info": about}

    def _ending(self, output: SglangOutput) -> Json | None:
        match output.finish_reason:
            case "length":
                return {"type": "length", "length": len(output.tokens), "ignored_stop": None}
            case "stop":
                return {"type": "stop", "matched": output.matched_stop}
            case "abort":
                return _aborted("Aborted", None)
        return None


def _aborted(message: str, status: int | None) -> Json:
    return {"type": "abort", "message": message, "status_code": status, "err_type": None}
