"""Finishing a reply that was cut inside a tool call.

The new leg's parser never saw the call's opening delimiter, and would send the rest as content. So
we use only the leg's token ids, and have an engine parse them after all the earlier ones.
"""

from collections.abc import Callable

import msgspec

from pd_proxy.resume.plan import CannotResume, Original, arguments_of_last_call
from pd_proxy.resume.tokenizer import Tokenizer
from pd_proxy.resume.transcript import Checkpoint
from proxy_core.api.notes import ODD_EVENT, Note, notes_of
from proxy_core.family.requests import Json
from proxy_core.http.decoding import is_whole_json

# Each call parses the whole reply again. A batch is a share of the reply so far, so all the calls
# together parse at most about this many times its length.
_SHARE = 16
_SMALLEST_BATCH = 16


class Derenderer:
    """Turns batches of a leg's ids into the deltas that the first leg would have sent."""

    def __init__(
        self, original: Original, checkpoint: Checkpoint, notes: list[Note], tokenizer: Tokenizer
    ) -> None:
        self._rules = original.family.resumes
        self._chat, self._prompt = original.body, checkpoint.prompt
        self._chunks = [note.ids for note in notes if note.ids]
        self._length = sum(map(len, self._chunks))
        self._call_ids = checkpoint.call_ids[:]
        self._last_shown = notes[-1]
        self._tokenizer = tokenizer
        self._waiting: list[int] = []
        self._arguments = arguments_of_last_call(notes)

    async def check(self) -> None:
        """Raise unless some engine derenders the last ids to just what the client got for them."""
        *earlier, last = self._chunks

        def is_the_same(delta: Json) -> bool:
            try:
                return notes_of(delta, None, last)[-1] == self._last_shown
            except ODD_EVENT:
                return False

        await self._ask(earlier, last, None, is_the_same)

    async def rewrite(self, choice: Json) -> Json | None:
        """Return the choice with its true delta, or None while its ids wait for more."""
        ids, reason = choice.get(self._rules.TOKEN_IDS) or [], choice.get("finish_reason")
        self._waiting += ids
        if not reason and len(self._waiting) < max(_SMALLEST_BATCH, self._length // _SHARE):
            return None
        batch, self._waiting = self._waiting, []
        # The chat route does not show the token that ends the text, but some derender routes do.
        has_stopped = reason in ("stop", "tool_calls")
        delta = await self._parse(batch[:-1] if has_stopped and ids else batch, None)
        if reason:
            delta = _joined(delta, await self._parse([], "stop" if has_stopped else reason))
        return choice | {"delta": delta, self._rules.TOKEN_IDS: batch}

    async def _parse(self, ids: list[int], finish_reason: str | None) -> Json:
        if not (ids or finish_reason):
            return {}
        delta = await self._ask(self._chunks, ids, finish_reason, self._is_plausible)
        self._chunks += [ids] if ids else []
        self._length += len(ids)
        for call in delta.get("tool_calls") or ():
            if call["index"] == len(self._call_ids):
                self._call_ids.append(call.get("id", ""))
                self._arguments = ""
            self._arguments += call.get("function", {}).get("arguments", "")
        return delta

    def _is_plausible(self, delta: Json) -> bool:
        """An engine without the tool parser would return a call's text as content."""
        if delta.get("tool_calls") or not delta.get("content"):
            return True
        return is_whole_json(self._arguments)

    async def _ask(
        self,
        earlier: list[list[int]],
        ids: list[int],
        reason: str | None,
        accept: Callable[[Json], bool],
    ) -> Json:
        # These are copies, so they are not kept from one call to the next.
        chat, prompt = msgspec.Raw(self._chat.data), self._prompt.followed_by([])
        fields = self._rules.derender_fields(chat, prompt, earlier, self._call_ids, ids, reason)
        if (delta := await self._tokenizer.derender(fields, self._length, accept)) is None:
            raise CannotResume(
                "it was cut in a tool call, and no engine could derender the rest; "
                "see --hold-tool-calls"
            )
        return delta


def _joined(first: Json, second: Json) -> Json:
    """Every value in a delta is a text or a list."""
    return first | {key: first[key] + one if key in first else one for key, one in second.items()}
