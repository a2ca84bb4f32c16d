"""Making a resumed leg's events look like the rest of the first leg's."""

import itertools
from abc import ABC, abstractmethod

import msgspec

from pd_proxy.filters.base import Filter
from pd_proxy.resume.continuation import counts, last_events
from pd_proxy.resume.derender import Derenderer
from pd_proxy.resume.opening import StopMatch, owed_text, spanning_stop, without_unshown_call
from pd_proxy.resume.plan import BROKEN_CHARACTER, CONTEXT, CannotResume, Original, Plan
from pd_proxy.resume.prompt_ids import are_same_ids
from pd_proxy.resume.reasoning import ReasoningCount
from pd_proxy.resume.tokenizer import NoText, Tokenizer
from pd_proxy.resume.transcript import Checkpoint
from proxy_core.api.choices import DONE_EVENT, IDENTITY, stop_strings
from proxy_core.api.events import Event
from proxy_core.api.nested import inner
from proxy_core.api.notes import (
    ODD_EVENT,
    REASONING_KEYS,
    Kind,
    Note,
    ids_of,
    notes_of,
    unpack_note,
)
from proxy_core.api.reader import Sift
from proxy_core.family.requests import Json
from proxy_core.http.events import as_event
from proxy_core.http.field_values import is_true, whole_number

_CHOICES = b'"choices":'
_OBJECT = msgspec.json.Decoder(Json)
_MOST_IDS_IN_A_CHARACTER = 4


class BaseSplice(Filter, ABC):
    """Rewrites the events of one leg that continues a cut stream.

    `adapt` does that before the filters, since it may have to ask a tokenizer. As a filter, it only
    says when ordinary tokens can take the lane, and counts them.
    """

    needs_tokens = True
    has_ended_reply = False  # at a stop string that the engine could not see

    @abstractmethod
    async def adapt(self, events: list[Event]) -> list[Event]:
        """Raises CannotResume if the new decoder is not carrying on where the last one was."""

    def sift_before(self, sift: Sift) -> Sift:
        return sift


class Splice(BaseSplice):
    """For the routes whose events have `choices`."""

    def __init__(
        self, original: Original, checkpoint: Checkpoint, plan: Plan, tokenizer: Tokenizer
    ) -> None:
        self._route, self._request, family = original
        self._reader, self._rules = family.readers[original.route], family.resumes
        # How this leg's events start, and how the client's do.
        self._their_start = self._our_start = b""
        self._checkpoint, self._plan = checkpoint, plan
        self._tokenizer = tokenizer
        self._kept = ids_of(plan.notes)
        self._has_ids = not self._rules.ids_come_last(self._route)
        self._has_running_usage = is_true(
            inner(original.body, "stream_options"), "continuous_usage_stats"
        )
        self._has_checked_prompt = not self._has_ids
        self._envelope = {k: v for k, v in checkpoint.envelope.items() if k in IDENTITY}
        self._reasoning = ReasoningCount(plan.notes, stop_strings(original.body), tokenizer)
        self._derenderer = None
        if plan.is_inside_call:
            self._derenderer = Derenderer(original, checkpoint, plan.notes, tokenizer)
        # The leg's first events wait here until one of them shows something.
        self._opening: list[Json] | None = None if plan.is_inside_call else []
        if self._route.streams_ids:
            self._opening = None
        self._is_between_calls = plan.state >= Kind.CALL_NAME

    async def adapt(self, events: list[Event]) -> list[Event]:
        adapted = b""
        try:
            for event in events:
                if not (self.has_ended_reply or event.is_comment):
                    adapted += DONE_EVENT if event.is_bare_end else await self._adapt(event)
        except ODD_EVENT:
            raise CannotResume("the next decoder sent an event that we cannot read") from None
        is_rewriting = self._opening is not None or self._derenderer or self._is_between_calls
        self.needs_tokens = bool(is_rewriting or not self._their_start)
        return self._reader.events(adapted)

    def sift_before(self, sift: Sift) -> Sift:
        """Once the leg has opened, an ordinary token differs only in the start of its event."""
        renumbers_calls = bool(self._checkpoint.call_ids)

        def spliced(event: bytes) -> tuple[bytes, bytes] | None:
            rest = event.removeprefix(self._their_start)
            if rest is event or b"completion_tokens" in rest:
                return None
            return (
                None if renumbers_calls and b"tool_calls" in rest else sift(self._our_start + rest)
            )

        return spliced

    def on_notes(self, notes: list[bytes]) -> None:
        self._reasoning.add(map(unpack_note, notes))

    async def _adapt(self, theirs: Event) -> bytes:
        if not self._has_ids and theirs.parsed and theirs.parsed.last_ids():
            return b""
        self._check_prompt(theirs)
        event = _OBJECT.decode(theirs.payload) | self._envelope
        # There the prompt's ids stand before the choices, so this event starts like no other.
        if not (self._route.streams_ids and theirs.prompt_ids):
            self._note_start(theirs.raw, event)
        if not event["choices"]:
            return await self._written(event)
        [choice] = event["choices"]
        self._reader.count_from_start(choice, len(self._kept))
        opens_chat = choice.get("delta", {}).pop("role", None)
        if opens_chat and not (choice.get(self._rules.TOKEN_IDS) or choice.get("finish_reason")):
            return b""
        if self._derenderer:
            if not (choice := await self._derenderer.rewrite(choice)):
                return b""
            event["choices"] = [choice]
        else:
            self._join_calls(choice)
        if self._checkpoint.call_ids and choice.get("finish_reason") == "stop":
            choice["finish_reason"] = "tool_calls"
        if self._opening is None:
            return await self._written(event)
        self._opening.append(event)
        first = next(
            (note for note in self._notes_of(choice) if note.kind is not Kind.NOTHING), None
        )
        if not (first or choice.get("finish_reason")):
            return b""
        opening, self._opening = self._opening, None
        return await self._open(opening, first)

    def _check_prompt(self, event: Event) -> None:
        if not self._has_checked_prompt:
            sent = self._checkpoint.prompt.followed_by(self._kept)
            if not are_same_ids(sent, event.prompt_ids or b"[]"):
                raise CannotResume("the next decoder did not take the token ids that we sent it")
            self._has_checked_prompt = True

    def _note_start(self, theirs: bytes, ours: Json) -> None:
        """The lane can be used only if all that we replace stands before the choices."""
        before = dict(itertools.takewhile(lambda pair: pair[0] != "choices", ours.items()))
        if not self._their_start and before.keys() >= self._envelope.keys():
            self._their_start = b"".join(theirs.partition(_CHOICES)[:2])
            self._our_start = b"".join(as_event(before | {"choices": 0}).rpartition(_CHOICES)[:2])

    def _notes_of(self, choice: Json) -> list[Note]:
        ids = choice.get(self._rules.TOKEN_IDS)
        return notes_of(choice.get("delta", {}), choice.get("text"), ids)

    def _join_calls(self, choice: Json) -> None:
        """The new parser numbers its calls from 0, and does not know that it is between two."""
        for call in choice.get("delta", {}).get("tool_calls") or ():
            call["index"] += len(self._checkpoint.call_ids)
        if self._is_between_calls:
            delta = choice["delta"]
            if (delta.get("content") or "").isspace():
                del delta["content"]
            self._is_between_calls = not (delta.get("content") or delta.get("tool_calls"))

    async def _open(self, events: list[Json], first: Note | None) -> bytes:
        plan, choices = self._plan, [event["choices"][0] for event in events]
        ids = [one for choice in choices for one in choice.get(self._rules.TOKEN_IDS) or ()]
        stops, text = stop_strings(self._request), None
        if plan.state is not Kind.NOTHING and (stops or self._route.has_parsers) and self._has_ids:
            try:
                before, text = await self._text_around_cut(ids, stops)
                if stops and spanning_stop(before, text, stops):
                    return await self._stop_early(events[-1], ids, stops)
            except NoText:
                if max(map(len, stops), default=0) > 1:
                    raise CannotResume("no prefiller answered on /detokenize") from None
        if text and not first and choices[-1].get("finish_reason") == "length":
            text = without_unshown_call(text)
        owed = plan.owed
        # The text of a stop string or a stop token is missing for a good reason.
        if self._route.has_parsers and (first or choices[-1].get(self._rules.MATCHED_STOP) is None):
            owed = owed_text(plan, first, text, is_at_once=self._hides_nothing(events))
        if owed:
            events = [self._event_with(owed, [], events[-1]), *events]
        return b"".join([await self._written(event) for event in events])

    def _hides_nothing(self, opening: list[Json]) -> bool:
        """Say whether the leg has shown its first token, which is then no delimiter."""
        if self._has_ids:
            return len(opening) == 1
        # Without ids, only a count can show that it has begun in reasoning and left it at once.
        reasoned = (opening[-1].get("usage") or {}).get("reasoning_tokens")
        return self._plan.state is Kind.REASONING and not reasoned

    async def _text_around_cut(self, new_ids: list[int], stops: list[str]) -> tuple[str, str]:
        """Return the end of the output before the cut, and the text of the new ids."""
        count = _MOST_IDS_IN_A_CHARACTER * max(map(len, stops), default=0) + CONTEXT
        prompt = self._checkpoint.prompt.last(CONTEXT) if len(self._kept) < count else []
        tail, text = prompt + self._kept[-count:], self._tokenizer.text
        before, whole = await text(tail), await text(tail + new_ids)
        # A stop string cannot begin in the prompt.
        start = len(await text(prompt)) if prompt and stops else 0
        return before[start:], whole[len(before) :]

    async def _stop_early(self, like: Json, ids: list[int], stops: list[str]) -> bytes:
        """End the reply at the id that completes a stop string which began before the cut."""
        count, match = 0, None
        while not match:
            count += 1
            before, after = await self._text_around_cut(ids[:count], stops)
            match = spanning_stop(before, after.rstrip(BROKEN_CHARACTER), stops)
            if count > len(ids):
                raise CannotResume("its text does not match its token ids")
        made = len(self._kept) + count
        if made <= (whole_number(self._request, "min_tokens") or 0):
            raise CannotResume("a stop string spans the cut, within min_tokens")
        event = self._last_event(match, len(before), ids[:count], like)
        self.has_ended_reply = True
        written = await self._written(event)
        return written + last_events(
            self._request, self._checkpoint, made, await self._reasoning.count()
        )

    def _last_event(self, match: StopMatch, cut_at: int, ids: list[int], like: Json) -> Json:
        owed = self._plan.owed
        event = self._event_with(owed[: max(0, len(owed) - (cut_at - match.start))], ids, like)
        reason = "tool_calls" if self._checkpoint.call_ids else "stop"
        event["choices"][0] |= {"finish_reason": reason, self._rules.MATCHED_STOP: match.stop}
        return event

    def _event_with(self, text: str, ids: list[int], like: Json) -> Json:
        """Return an event that adds text of the kind in which the stream was cut."""
        choice: Json = {
            "index": 0,
            "logprobs": None,
            "finish_reason": None,
            self._rules.TOKEN_IDS: ids,
        }
        if not self._route.has_parsers:
            choice["text"] = text
        elif self._plan.state is Kind.REASONING:
            keys = [key for key in REASONING_KEYS if key in like["choices"][0]["delta"]]
            choice["delta"] = dict.fromkeys(keys or REASONING_KEYS[:1], text)
        else:
            choice["delta"] = {"content": text}
        event = like | {"choices": [choice]}
        if usage := like.get("usage"):
            event["usage"] = msgspec.to_builtins(usage) | {"completion_tokens": len(ids)}
        return event

    async def _written(self, event: Json) -> bytes:
        for choice in event["choices"]:
            self._reasoning.add(self._notes_of(choice))
        if event["choices"] and not (self._has_ids or self._has_running_usage):
            event.pop("usage", None)  # it is we who have asked for it
        if usage := event.get("usage"):
            made = len(self._kept) + usage["completion_tokens"]
            usage |= counts(len(self._checkpoint.prompt), made)
            if details := usage.get("prompt_tokens_details"):
                # These are about the longer prompt, which is none of the client's.
                names = details.keys() & {"cached_tokens", "created_cache_tokens"}
                details |= dict.fromkeys(names, 0)
            details = usage.get("completion_tokens_details") or {}
            for counted in filter(lambda one: "reasoning_tokens" in one, (usage, details)):
                counted["reasoning_tokens"] = await self._reasoned(counted["reasoning_tokens"])
        return as_event(event)

    async def _reasoned(self, of_leg: int | None) -> int:
        if self._has_ids:
            return await self._reasoning.count() or 0
        earlier = len(ids_of([note for note in self._plan.notes if note.kind is Kind.REASONING]))
        return earlier + (of_leg or 0) if self._plan.state <= Kind.REASONING else earlier
