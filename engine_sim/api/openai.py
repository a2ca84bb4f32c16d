"""The replies of completions and chat, and the list of models."""

import time

from engine_sim.api.shapes import FINGERPRINT, Json, event, nulls
from engine_sim.api.validation import Job, Refusal
from engine_sim.language import detokenize

_DONE = b"data: [DONE]\n\n"


def model_list(model: str, max_model_len: int) -> Json:
    card = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": FINGERPRINT,
        "root": model,
        "parent": None,
        "max_model_len": max_model_len,
        "permission": [],
    }
    return {"object": "list", "data": [card]}


class Completions:
    """Builds the replies and stream events of completions and chat, as vLLM sends them."""

    def whole(self, job: Job, outputs: list[list[int]], kv_params: Json | None) -> Json:
        reply: Json = _envelope(job, "chat.completion") | {
            "choices": [_whole_choice(job, index, tokens) for index, tokens in enumerate(outputs)],
            "service_tier": None,
            "system_fingerprint": FINGERPRINT,
            "usage": _usage(job) | {"completion_tokens_details": None},
            "kv_transfer_params": kv_params,
            "ec_transfer_params": None,
            "metrics": None,
        }
        details = reply["usage"]["prompt_tokens_details"]
        details.setdefault("created_cache_tokens", None)
        details["multimodal_tokens"] = None
        if job.chat:
            reply |= nulls("prompt_logprobs", "prompt_text") | _prompt_ids(job, 0)
        return reply

    def preamble(self, job: Job) -> bytes:
        return b""

    def token(self, job: Job, outputs: list[list[int]], index: int) -> bytes:
        token, position = outputs[index][-1], len(outputs[index])
        last = position == job.max_tokens
        envelope = _envelope(job, "chat.completion.chunk")
        unfinished = nulls("logprobs", "finish_reason")
        opening = _roles(job) if sum(map(len, outputs)) == 1 else b""
        choice: Json = {"index": index}
        if job.chat:
            choice |= {"delta": {"content": detokenize([token])}, **unfinished}
        else:
            choice |= {"text": detokenize([token]), **unfinished, "stop_reason": None}
            choice |= _prompt_ids(job, index) if position == 1 else nulls("prompt_token_ids")
        choice["token_ids"] = [token] if job.return_token_ids else None
        envelope["choices"] = [choice]
        if last:
            choice |= {"finish_reason": "length", "stop_reason": None}
            if not job.include_usage:
                envelope["system_fingerprint"] = FINGERPRINT
        return opening + event(envelope | _usage_so_far(job, index, position))

    def closing(self, job: Job, outputs: list[list[int]]) -> bytes:
        ending = b"" if any(outputs) else _roles(job)
        if job.cut_short_by:
            choice: Json = {"index": 0} | ({"delta": {"content": ""}} if job.chat else {"text": ""})
            choice |= _stop(job) | {"token_ids": [] if job.return_token_ids else None}
            ending += event(_envelope(job, "chat.completion.chunk") | {"choices": [choice]})
        if not job.include_usage:
            return ending + _DONE
        totals = {"choices": [], "usage": _usage(job), "system_fingerprint": FINGERPRINT}
        return ending + event(_envelope(job, "chat.completion.chunk") | totals) + _DONE

    def failure(self, job: Job, outputs: list[list[int]], refusal: Refusal) -> bytes:
        return (b"" if any(outputs) else _roles(job)) + event(refusal.body) + _DONE


def _whole_choice(job: Job, index: int, tokens: list[int]) -> Json:
    choice = {
        "index": index,
        **_stop(job),
        "token_ids": tokens if job.return_token_ids else None,
        **nulls("logprobs", "routed_experts"),
    }
    text = detokenize(tokens)
    if not job.chat:
        return choice | {"text": text, "prompt_logprobs": None} | _prompt_ids(job, index)
    unused = nulls("refusal", "annotations", "audio", "function_call", "reasoning")
    return choice | {"message": {"role": "assistant", "content": text, **unused}}


def _roles(job: Job) -> bytes:
    """Return the role events that open a chat's choices. vLLM sends them even before an error."""
    role = {"delta": {"role": "assistant", "content": ""}, **nulls("logprobs", "finish_reason")}
    envelope = _envelope(job, "chat.completion.chunk")
    rest = _prompt_ids(job, 0) | nulls("prompt_text")
    rest |= _usage_so_far(job, 0, 0)
    choices = ({"index": index} | role for index in range(job.n if job.chat else 0))
    return b"".join(event(envelope | {"choices": [choice]} | rest) for choice in choices)


def _stop(job: Job) -> Json:
    reasons = {"": ("length", None), "abort": ("abort", None), "recomputed": ("stop", "recomputed")}
    return dict(zip(("finish_reason", "stop_reason"), reasons[job.cut_short_by], strict=True))


def _envelope(job: Job, chat_object: str) -> Json:
    kind = chat_object if job.chat else "text_completion"
    return {"id": job.id, "object": kind, "created": job.created, "model": job.model}


def _usage(job: Job) -> Json:
    details = {"cached_tokens": job.cached_tokens} | (
        {"created_cache_tokens": 0} if job.chat else {}
    )
    counts = _counts(job.prompt_tokens, job.sequences * job.max_tokens)
    return counts | {"prompt_tokens_details": details}


def _usage_so_far(job: Job, choice: int, made: int) -> Json:
    if not job.continuous_usage:
        return {}
    return {"usage": _counts(len(job.prompts[choice // job.n]), made)}


def _counts(prompt: int, completion: int) -> Json:
    total = prompt + completion
    return {"prompt_tokens": prompt, "total_tokens": total, "completion_tokens": completion}


def _prompt_ids(job: Job, choice: int) -> Json:
    return {"prompt_token_ids": job.prompts[choice // job.n] if job.return_token_ids else None}
