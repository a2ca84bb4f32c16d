"""The replies of completions and chat, and the list of models."""

import time

from engine_sim.api.fields import Refusal
from engine_sim.api.shapes import FINGERPRINT, Json, Shape, event, nulls
from engine_sim.api.validation import Job
from engine_sim.config import Config
from engine_sim.output import Output, Step
from engine_sim.parsers.delta import CallPiece, Delta

DONE = b"data: [DONE]\n\n"
CUT_SHORT: dict[str, Json] = {
    "abort": {"finish_reason": "abort", "stop_reason": None},
    "recomputed": {"finish_reason": "stop", "stop_reason": "recomputed"},
}


def model_list(config: Config, adapters: list[str]) -> Json:
    card = {
        "id": config.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": FINGERPRINT,
        "root": config.weights,
        "parent": None,
        "max_model_len": config.max_model_len,
        "permission": [],
    }
    adapted = card | {"parent": config.model, "max_model_len": None}
    loaded = [adapted | {"id": name, "root": f"/adapters/{name}"} for name in adapters]
    loaded += [adapted | {"id": a.name, "root": a.path} for a in config.loaded_adapters.values()]
    return {"object": "list", "data": [card, *loaded]}


class Completions(Shape):
    """Builds the replies and stream events of completions and chat, as vLLM sends them."""

    def __init__(self, job: Job, outputs: list[Output]) -> None:
        super().__init__(job, outputs)
        self._has_started = False
        # vLLM hides the ids with the reasoning, because a client could decode them.
        self._shows_ids = job.return_token_ids and job.features.shows_reasoning

    def whole(self, kv_params: Json | None) -> Json:
        job, usage = self._job, self._usage()
        usage.setdefault("completion_tokens_details", None)
        details = usage["prompt_tokens_details"]
        details.setdefault("created_cache_tokens", None)
        details["multimodal_tokens"] = None
        reply: Json = _envelope(job, "chat.completion") | {
            "choices": [self._whole_choice(index) for index in range(job.sequences)],
            "service_tier": None,
            "system_fingerprint": FINGERPRINT,
            "usage": usage,
            "kv_transfer_params": kv_params,
            "ec_transfer_params": None,
            "metrics": None,
        }
        if job.chat:
            reply |= nulls("prompt_logprobs", "prompt_text") | _prompt_ids(job, 0)
        return _without(reply, job.version.unknown_fields)

    def step(self, index: int, step: Step) -> bytes:
        job, output, opening = self._job, self._outputs[index], self._roles()
        if step.delta is None and not (output.finish_reason or self._shows_ids):
            return opening
        delta, unfinished = step.delta or Delta(), nulls("logprobs", "finish_reason")
        choice: Json = {"index": index}
        if job.chat:
            choice |= {"delta": _delta(job, delta), **unfinished}
        else:
            choice |= {"text": delta.content, **unfinished, "stop_reason": None}
            is_first = len(output.tokens) == len(step.tokens)
            choice |= _prompt_ids(job, index) if is_first else nulls("prompt_token_ids")
        choice["token_ids"] = step.tokens if self._shows_ids else None
        rest = self._usage_so_far(index, len(output.tokens), output.reasoning_tokens)
        if output.finish_reason:
            choice |= _ending(output)
            if job.version.is_exact:
                choice["token_ids"] = choice.pop("token_ids")
            if not job.include_usage:
                rest["system_fingerprint"] = FINGERPRINT
        return opening + self._choice_event(choice, rest)

    def closing(self) -> bytes:
        job, ending = self._job, self._roles()
        if job.cut_short_by:
            choice: Json = {"index": 0} | ({"delta": {"content": ""}} if job.chat else {"text": ""})
            choice |= CUT_SHORT[job.cut_short_by] | {"token_ids": [] if self._shows_ids else None}
            ending += self._choice_event(choice, {})
        if not job.include_usage:
            return ending + DONE
        totals = {"choices": [], "usage": self._usage(), "system_fingerprint": FINGERPRINT}
        return ending + self._event(totals) + DONE

    def failure(self, refusal: Refusal) -> bytes:
        return self._roles() + event(refusal.body) + DONE

    def _whole_choice(self, index: int) -> Json:
        job, output = self._job, self._outputs[index]
        whole = output.whole()
        choice = {
            "index": index,
            **(CUT_SHORT.get(job.cut_short_by) or _ending(output)),
            "token_ids": output.tokens if self._shows_ids else None,
            **nulls("logprobs", "routed_experts"),
            **(nulls("weight_versions") if job.version.has_weight_versions else {}),
        }
        if not job.chat:
            choice |= {"text": whole.content, "prompt_logprobs": None}
            return choice | _prompt_ids(job, index)
        message: Json = {"role": "assistant", "content": whole.content}
        message |= nulls("refusal", "annotations", "audio", "function_call")
        if whole.calls:
            message["tool_calls"] = [_without(_call(call), ("index",)) for call in whole.calls]
        return choice | {"message": message | {job.version.reasoning_field: whole.reasoning}}

    def _roles(self) -> bytes:
        """Return, once, the events that open a chat. vLLM sends them even before an error."""
        if self._has_started or not self._job.chat:
            return b""
        self._has_started = True
        role = {"delta": {"role": "assistant", "content": ""}, **nulls("logprobs", "finish_reason")}
        rest = _prompt_ids(self._job, 0) | nulls("prompt_text")
        usage = self._usage_so_far(0, 0, 0)
        rest = usage | rest if self._job.version.is_exact else rest | usage
        choices = ({"index": index} | role for index in range(self._job.n))
        return b"".join(self._event({"choices": [choice]} | rest) for choice in choices)

    def _choice_event(self, choice: Json, rest: Json) -> bytes:
        version = self._job.version
        if version.has_weight_versions and (choice["finish_reason"] or not self._job.chat):
            choice["weight_versions"] = None
        if version.writes_unset_fields and not self._job.chat:
            usage = rest.get("usage")
            rest["usage"] = usage and usage | nulls("prompt_tokens_details")
        if version.streams_kv_params:
            rest["kv_transfer_params"] = None
        return self._event({"choices": [choice]} | rest)

    def _event(self, fields: Json) -> bytes:
        payload = _envelope(self._job, "chat.completion.chunk") | fields
        return event(_without(payload, self._job.version.unknown_fields))

    def _usage(self) -> Json:
        job = self._job
        details = {"cached_tokens": job.cached_tokens}
        details |= {"created_cache_tokens": 0} if job.chat else {}
        made = sum(len(output.tokens) for output in self._outputs)
        # Plain text that is cut short reports its token limit, so nobody can rely on that count.
        if job.cut_short_by and not job.features.ends_by_itself:
            made = job.sequences * job.max_tokens
        reasoned = sum(output.reasoning_tokens for output in self._outputs)
        usage = counts(job.prompt_tokens, made) | {"prompt_tokens_details": details}
        return usage | _reasoning_count(job, reasoned)

    def _usage_so_far(self, choice: int, made: int, reasoned: int) -> Json:
        job = self._job
        if not job.continuous_usage:
            return {}
        usage = counts(len(job.prompt_of(choice)), made)
        if job.chat and job.version.is_exact:
            usage["completion_tokens_details"] = None
        return {"usage": usage | _reasoning_count(job, reasoned)}


def counts(prompt: int, completion: int) -> Json:
    total = prompt + completion
    return {"prompt_tokens": prompt, "total_tokens": total, "completion_tokens": completion}


def _delta(job: Job, delta: Delta) -> Json:
    fields: Json = {}
    if delta.content is not None or delta.calls:
        fields["content"] = delta.content
    if delta.reasoning is not None or (fields and not job.features.shows_reasoning):
        fields[job.version.reasoning_field] = delta.reasoning
    if delta.calls:
        fields["tool_calls"] = list(map(_call, delta.calls))
    return fields


def _call(piece: CallPiece) -> Json:
    function = {"name": piece.name, "arguments": piece.arguments}
    call: Json = {"id": piece.id, "type": "function"} if piece.id else {}
    known = {name: value for name, value in function.items() if value is not None}
    return call | {"index": piece.index, "function": known}


def _ending(output: Output) -> Json:
    return {"finish_reason": output.chat_finish_reason(), "stop_reason": output.stop_reason}


def _envelope(job: Job, chat_object: str) -> Json:
    kind = chat_object if job.chat else "text_completion"
    return {"id": job.id, "object": kind, "created": job.created, "model": job.model}


def _reasoning_count(job: Job, tokens: int) -> Json:
    if not job.features.parser:
        return {}
    return {"completion_tokens_details": {"reasoning_tokens": tokens}}


def _prompt_ids(job: Job, choice: int) -> Json:
    return {"prompt_token_ids": job.prompt_of(choice) if job.return_token_ids else None}


def _without(payload: Json, names: tuple[str, ...]) -> Json:
    """Remove the named fields at every depth."""

    def pruned(value: object) -> object:
        if isinstance(value, list):
            return list(map(pruned, value))
        return _without(value, names) if isinstance(value, dict) else value

    if not names:
        return payload
    return {name: pruned(value) for name, value in payload.items() if name not in names}
