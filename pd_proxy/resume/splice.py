"""Making a resumed leg's events look like the rest of the first leg's."""

import msgspec

from pd_proxy.resume.continuation import counts, last_events
from pd_proxy.resume.derender import Derenderer
from pd_proxy.resume.opening import StopMatch, owed_text, spanning_stop, without_unshown_call
from pd_proxy.resume.plan import BROKEN_CHARACTER, CONTEXT, CannotResume, Plan
from pd_proxy.resume.reasoning import ReasoningCount
from pd_proxy.resume.tokenizer import NoText, Tokenizer
from pd_proxy.resume.transcript import (
    ODD_EVENT,
    REASONING_KEYS,
    Checkpoint,
    Json,
    calls_in,
    notes_of,
)
from proxy_core.api.choices import DONE, DONE_EVENT, stop_strings
from proxy_core.api.route import Route
from proxy_core.http.body import RequestBody
from proxy_core.http.events import as_event, payloads
from proxy_core.http.field_values import whole_number
from proxy_core.vllm.token_ids import Kind, Note, ids_of

_OBJECT = msgspec.json.Decoder(Json)
_MOST_IDS_IN_A_CHARACTER = 4


class Splice:
    """Rewrites the events of one leg that continues a cut stream."""

    def __init__(
        self,
        route: Route,
        request: RequestBody,
        checkpoint: Checkpoint,
        plan: Plan,
        tokenizer: Tokenizer,
    ) -> None:
        self.has_ended_reply = False  # at a stop string that the engine could not see
        self._route, self._request = route, request
        self._checkpoint, self._plan = checkpoint, plan
        self._tokenizer = tokenizer
        self._kept = ids_of(plan.notes)
        self._expected_prompt: list[int] | None = checkpoint.prompt + self._kept
        self._envelope = {k: v for k, v in checkpoint.envelope.items() if k in ("id", "created")}
        self._reasoning = ReasoningCount(plan.notes, stop_strings(request), tokenizer)
        self._derenderer = None
        if plan.is_inside_call:
            self._derenderer = Derenderer(request, checkpoint, plan.notes, tokenizer)
        # The leg's first events wait here until one of them shows something.
        self._opening: list[Json] | None = None if plan.is_inside_call else []
        self._is_between_calls = plan.state >= Kind.CALL_NAME

    async def adapt(self, events: bytes) -> bytes:
        """Raises CannotResume if the new decoder is not carrying on where the last one was."""
        adapted = b""
        try:
            for payload in payloads(events):
                if not self.has_ended_reply:
                    adapted += DONE_EVENT if payload == DONE else await self._adapt(payload)
        except ODD_EVENT:
            raise CannotResume("the next decoder sent an event that we cannot read") from None
        return adapted

    async def _adapt(self, payload: bytes) -> bytes:
        event = _OBJECT.decode(payload) | self._envelope
        self._check_prompt(event)
        if not event["choices"]:
            return await self._written(event)
        [choice] = event["choices"]
        opens_chat = choice.get("delta", {}).pop("role", None)
        if opens_chat and not (choice.get("token_ids") or choice.get("finish_reason")):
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
        first = next((note for note in notes_of(choice) if note.kind is not Kind.NOTHING), None)
        if not (first or choice.get("finish_reason")):
            return b""
        opening, self._opening = self._opening, None
        return await self._open(opening, first)

    def _check_prompt(self, event: Json) -> None:
        if self._expected_prompt is not None:
            holder = event if "prompt_token_ids" in event else event["choices"][0]
            if holder.get("prompt_token_ids") != self._expected_prompt:
                raise CannotResume("the next decoder did not take the token ids that we sent it")
            holder["prompt_token_ids"] = self._expected_prompt = None

    def _join_calls(self, choice: Json) -> None:
        """The new parser numbers its calls from 0, and does not know that it is between two."""
        for call in calls_in(choice):
            call["index"] += len(self._checkpoint.call_ids)
        if self._is_between_calls:
            delta = choice["delta"]
            if (delta.get("content") or "").isspace():
                del delta["content"]
            self._is_between_calls = not (delta.get("content") or delta.get("tool_calls"))

    async def _open(self, events: list[Json], first: Note | None) -> bytes:
        plan, choices = self._plan, [event["choices"][0] for event in events]
        ids = [one for choice in choices for one in choice.get("token_ids") or ()]
        stops, text = stop_strings(self._request), None
        if plan.state is not Kind.NOTHING and (stops or self._route.has_parsers):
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
        if self._route.has_parsers and (first or choices[-1].get("stop_reason") is None):
            owed = owed_text(plan, first, text, is_at_once=len(events) == 1)
        if owed:
            events = [self._event_with(owed, [], events[-1]), *events]
        return b"".join([await self._written(event) for event in events])

    async def _text_around_cut(self, new_ids: list[int], stops: list[str]) -> tuple[str, str]:
        """Return the end of the output before the cut, and the text of the new ids."""
        count = _MOST_IDS_IN_A_CHARACTER * max(map(len, stops), default=0) + CONTEXT
        prompt = self._checkpoint.prompt[-CONTEXT:] if len(self._kept) < count else []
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
        event["choices"][0] |= {"finish_reason": reason, "stop_reason": match.stop}
        return event

    def _event_with(self, text: str, ids: list[int], like: Json) -> Json:
        """Return an event that adds text of the kind in which the stream was cut."""
        choice: Json = {"index": 0, "logprobs": None, "finish_reason": None, "token_ids": ids}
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
            self._reasoning.add(notes_of(choice))
        if usage := event.get("usage"):
            made = len(self._kept) + usage["completion_tokens"]
            usage |= counts(len(self._checkpoint.prompt), made)
            if details := usage.get("prompt_tokens_details"):
                # These are about the longer prompt, which is none of the client's.
                names = details.keys() & {"cached_tokens", "created_cache_tokens"}
                details |= dict.fromkeys(names, 0)
            details = usage.get("completion_tokens_details") or {}
            if "reasoning_tokens" in details:
                details["reasoning_tokens"] = await self._reasoning.count() or 0
        return as_event(event)
