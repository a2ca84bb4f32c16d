"""/inference/v1/generate, which takes token ids and gives token ids."""

from typing import Any

from engine_sim.api import validation
from engine_sim.api.fields import Refusal, Route, field, schema_error
from engine_sim.api.openai import CUT_SHORT, DONE, counts
from engine_sim.api.shapes import Json, Shape, event, nulls
from engine_sim.api.validation import Job
from engine_sim.config import Config
from engine_sim.output import Output, Step

_OF_THE_BODY = ("model", "stream", "cache_salt", "priority", "return_token_ids")
_OF_SAMPLING = ("n", "seed", "max_tokens", "min_tokens", "ignore_eos", "stop")


def read_job(body: dict[str, Any], route: Route, request_id: str, config: Config) -> Job:
    """It runs as a completion would. A field in the wrong one of the two places is ignored."""
    if not isinstance(sampling := body.get("sampling_params"), dict):
        raise schema_error("body.sampling_params", "Field required")
    ids = field(body, "token_ids", list, [])
    if not ids or not all(type(one) is int and one >= 0 for one in ids):
        raise schema_error("body.token_ids", "Input should be a list of token ids")
    flat = {name: body.get(name) for name in _OF_THE_BODY} | {"prompt": ids}
    flat |= {name: sampling.get(name) for name in _OF_SAMPLING}
    if field(body, "stream", bool, False):
        flat["stream_options"] = body.get("stream_options")
    # Connectors read `extra_args`, into which vLLM copies the top-level field.
    nested = field(sampling, "extra_args", dict, {}).get("kv_transfer_params")
    flat["kv_transfer_params"] = field(body, "kv_transfer_params", dict, nested or {})
    job = validation.read_job(flat, Route.COMPLETIONS, request_id, config)
    job.route, job.id = route, f"generate-tokens-{request_id}"
    job.echoed = {name: sampling.get(name) for name in ("logprobs", "prompt_logprobs")}
    return job


class Tokens(Shape):
    """Builds the replies and stream events, as vLLM sends them in its `tokens` mode."""

    def __init__(self, job: Job, outputs: list[Output]) -> None:
        super().__init__(job, outputs)
        self._owes_prompt = job.return_token_ids

    def whole(self, kv_params: Json | None) -> Json:
        job = self._job
        choices = [self._choice(index, one.tokens) for index, one in enumerate(self._outputs)]
        return {
            "request_id": job.id,
            "model": job.model,
            "created": job.created,
            "usage": self._usage(),
            "prompt_logprobs": self._prompt_logprobs(),
            "prompt_token_ids": job.prompts[0] if job.return_token_ids else None,
            "kv_transfer_params": kv_params,
            "ec_transfer_params": None,
            "output_mode": "tokens",
            "choices": choices,
        }

    def step(self, index: int, step: Step) -> bytes:
        job, made = self._job, len(self._outputs[index].tokens)
        before: Json = {"usage": counts(job.prompt_tokens, made) if job.continuous_usage else None}
        if self._owes_prompt:
            self._owes_prompt, before["prompt_token_ids"] = False, job.prompts[0]
        return self._event(before, [self._choice(index, step.tokens)])

    def closing(self) -> bytes:
        job = self._job
        cut = self._event(nulls("usage"), [self._choice(0, [])]) if job.cut_short_by else b""
        totals = self._event({"usage": self._usage()}, []) if job.include_usage else b""
        return cut + totals + DONE

    def failure(self, refusal: Refusal) -> bytes:
        return event(refusal.body) + DONE

    def _event(self, before: Json, choices: list[Json]) -> bytes:
        return event(
            {"request_id": self._job.id, **before, "output_mode": "tokens", "choices": choices}
        )

    def _choice(self, index: int, ids: list[int]) -> Json:
        """`ids` are the latest of that choice."""
        job, output = self._job, self._outputs[index]
        ending = {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
        choice: Json = {"index": index, **CUT_SHORT.get(job.cut_short_by, ending), "token_ids": ids}
        choice |= nulls("routed_experts", "sampling_mask", "weight_versions", "logprobs")
        made = len(output.tokens)
        if choice["finish_reason"]:
            choice["weight_versions"] = [{"version": "default", "start": 0, "end": made}]
        if job.echoed["logprobs"] is not None:
            places = enumerate(ids, job.prompt_tokens + made - len(ids))
            entries = [{"token_id": one, "logprob": _logprob(at, one)} for at, one in places]
            choice["logprobs"] = {"content": entries}
        return choice

    def _prompt_logprobs(self) -> list[Json | None] | None:
        """Only the tokens that this engine has computed have one."""
        job = self._job
        if job.echoed["prompt_logprobs"] is None:
            return None
        places = list(enumerate(job.prompts[0]))[max(1, job.cached_tokens) :]
        return [None, *({str(one): {"logprob": _logprob(at, one)}} for at, one in places)]

    def _usage(self) -> Json:
        made = sum(len(output.tokens) for output in self._outputs)
        details = {"cached_tokens": self._job.cached_tokens}
        return counts(self._job.prompt_tokens, made) | {"prompt_tokens_details": details}


def _logprob(position: int, token: int) -> float:
    """It depends on the position in the whole text, so one that is out of place shows."""
    return -(position + token % 7) / 64
