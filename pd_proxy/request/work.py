"""What engines have done for a request or a part, over all its attempts. Metering reads it."""

import asyncio

from pd_proxy.request.usage import PromptUsage
from pd_proxy.resume.transcript import Transcript


class Work:
    """A retry takes the place of the attempt before it. A resume only adds to the output."""

    is_begun = False
    has_lost_attempt = False  # engines have worked on one that we threw away
    usage: PromptUsage | None = None  # of the attempt that counts
    estimated_prompt = 0  # for a request that has one leg, and so no `usage`
    output_tokens: int | None = None  # an estimate; None if no decoder has had the request
    legs_shown = 0  # whose output the client has had
    pays_for_prompt = True  # a prompt counts once, however many samples it has
    # This has the token ids of a stream that was cut. A whole one brings its own usage.
    transcript: Transcript | None = None
    # The releaser's tasks, under which engines go on working although the attempt has ended.
    left_running: frozenset[asyncio.Task[None]] = frozenset()

    def note_attempt(self, usage: PromptUsage, output_tokens: int | None, is_shown: bool) -> None:
        if output_tokens is None and not (usage.has_prefill or usage.is_counted):
            return
        if not self.legs_shown:
            self.is_begun, self.usage, self.output_tokens = True, usage, output_tokens
        elif is_shown:
            self.output_tokens = (self.output_tokens or 0) + (output_tokens or 0)
        if is_shown:
            self.legs_shown += 1

    def note_one_leg(self, estimated_tokens: int) -> None:
        self.is_begun, self.estimated_prompt, self.legs_shown = True, estimated_tokens, 1

    def note_left_running(self, task: asyncio.Task[None]) -> None:
        self.left_running |= {task}
        task.add_done_callback(self._note_stopped)

    def _note_stopped(self, task: asyncio.Task[None]) -> None:
        self.left_running -= {task}

    def forget(self) -> None:
        """We have thrown the attempt away, so its tenant does not pay for it."""
        self.has_lost_attempt |= self.is_begun
        self.is_begun = False

    def note_further_sample(self) -> None:
        self.pays_for_prompt = False

    def keep(self, transcript: Transcript | None) -> None:
        self.transcript = transcript
