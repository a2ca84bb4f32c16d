"""Taking each step's tokens from the model, until a sequence ends."""

from typing import NamedTuple

from engine_sim.api.validation import Job
from engine_sim.language import Context
from engine_sim.model import Model
from engine_sim.vocabulary import END_OF_TEXT


class Sampled(NamedTuple):
    tokens: list[int]
    finish_reason: str | None


class Sampler:
    """Applies a request's token limits to one sequence. Stop strings are not its concern."""

    def __init__(self, job: Job, prompt: list[int], context: Context) -> None:
        self.job = job
        self._model = Model(prompt, context, job.features.grammar, job.weights_version)
        self._made = 0

    def step(self) -> Sampled:
        job, tokens = self.job, []
        # The first step has no draft tokens to accept.
        has_drafts = self._made and job.tokens_per_step > 1
        for _ in range(1 + self._model.roll(job.tokens_per_step) if has_drafts else 1):
            tokens.append(self._model.next_token(may_end=self._made >= job.min_tokens))
            self._made += 1
            if tokens[-1] == END_OF_TEXT and not job.ignore_eos:
                return Sampled(tokens, "stop")
            if self._made == job.max_tokens:
                return Sampled(tokens, "length")
        return Sampled(tokens, None)
