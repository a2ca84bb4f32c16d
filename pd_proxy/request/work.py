"""What engines have done for one sequence, over all its attempts. Metering reads it. No I/O."""

from pd_proxy.request.usage import PromptUsage
from pd_proxy.resume.transcript import Transcript


class Work:
    """A retry takes the place of the attempt before it. A resume only adds to the output."""

    is_begun = False
    prompt_tokens, is_prompt_counted = 0, False
    cached_tokens: int | None = None
    output_tokens: int | None = None  # an estimate; None if no decoder has had the request
    legs_shown = 0  # whose output the client has had
    pays_for_prompt = True  # a prompt counts once, however many samples it has
    # This has the exact counts of a stream that was cut. A whole one brings its own usage.
    transcript: Transcript | None = None

    def note_attempt(self, usage: PromptUsage, output_tokens: int | None, is_shown: bool) -> None:
        if output_tokens is None and not (usage.has_prefill or usage.is_counted):
            return
        if not self.legs_shown:
            self.is_begun, self.output_tokens = True, output_tokens
            self.prompt_tokens, self.is_prompt_counted = usage.tokens, usage.is_counted
            self.cached_tokens = usage.cached_tokens
        elif is_shown:
            self.output_tokens = (self.output_tokens or 0) + (output_tokens or 0)
        if is_shown:
            self.legs_shown += 1

    def note_one_leg(self, estimated_tokens: int) -> None:
        self.is_begun, self.prompt_tokens, self.legs_shown = True, estimated_tokens, 1

    def forget(self) -> None:
        self.is_begun = False

    def note_further_sample(self) -> None:
        self.pays_for_prompt = False

    def keep(self, transcript: Transcript | None) -> None:
        self.transcript = transcript
