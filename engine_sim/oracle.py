"""The right reply to a request, worked out without a server."""

from dataclasses import dataclass
from typing import Any

from engine_sim.api.blocks import blocks_of
from engine_sim.api.fields import Route
from engine_sim.api.validation import read_job
from engine_sim.config import Config
from engine_sim.language import absorb
from engine_sim.output import Output
from engine_sim.sampler import Sampler
from engine_sim.sglang.output import SglangOutput
from engine_sim.sglang.request import read_call


@dataclass(frozen=True)
class Reply:
    """One choice of a reply. On every route, the finish reason is in the words of a chat."""

    reasoning: str
    content: str
    calls: list[tuple[str, str]]  # each call's name and arguments; its id is random
    finish_reason: str | None
    stop_reason: str | None
    prompt_token_ids: list[int]
    token_ids: list[int]
    reasoning_tokens: int

    @property
    def usage(self) -> dict[str, int]:
        prompt, made = len(self.prompt_token_ids), len(self.token_ids)
        return {"prompt_tokens": prompt, "total_tokens": prompt + made, "completion_tokens": made}


def right_reply(path: str, body: dict[str, Any], config: Config) -> Reply:
    """Return the first choice of the reply that an undisturbed engine with `config` gives.

    As on vLLM, the reply can depend on whether `body` asks for a stream.
    """
    if config.is_sglang:
        call = read_call(path, body, {}, config)
        job = call.job
        output: Output = SglangOutput(job, call.separates_reasoning)
    else:
        job = read_job(body, Route(path), "", config)
        output = Output(job, job.prompts[0])
    prompt = job.prompts[0]
    sampler = Sampler(job, prompt, absorb(prompt, job.weights_version))
    deltas = []
    while not output.finish_reason:
        deltas.append(output.add(sampler.step()).delta)
    blocks = blocks_of(*deltas) if job.stream else blocks_of(output.whole())
    return Reply(
        reasoning="".join(block.text for block in blocks if block.kind == "reasoning"),
        content="".join(block.text for block in blocks if block.kind == "text"),
        calls=[(block.name, block.text) for block in blocks if block.name is not None],
        finish_reason=output.chat_finish_reason(),
        stop_reason=output.stop_reason,
        prompt_token_ids=prompt,
        token_ids=output.tokens,
        reasoning_tokens=output.reasoning_tokens,
    )
