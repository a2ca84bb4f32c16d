"""Putting a streamed chat or completion together as a client does, and checking it."""

from tests.support.replies import without_comments


class Seen:
    """What a client puts together from a stream."""

    def __init__(self, answer):
        *events, last = answer.events
        self.error = None if last == "[DONE]" else last["error"]["message"]
        self.usage = next((event["usage"] for event in events if not event["choices"]), None)
        choices = [choice for event in events for choice in event["choices"]]
        deltas = [choice.get("delta") or {"content": choice.get("text")} for choice in choices]
        self.reasoning, sglangs_reasoning, self.content = (
            "".join(delta.get(name) or "" for delta in deltas)
            for name in ("reasoning", "reasoning_content", "content")
        )
        self.reasoning = self.reasoning or sglangs_reasoning
        self.calls, call_ids = [], set()
        for piece in (piece for delta in deltas for piece in delta.get("tool_calls") or ()):
            if piece.get("id"):
                assert (piece["index"], piece["id"] in call_ids) == (len(self.calls), False)
                call_ids.add(piece["id"])
                self.calls.append((piece["function"]["name"], ""))
            name, arguments = self.calls[piece["index"]]
            more = piece["function"].get("arguments") or ""
            self.calls[piece["index"]] = name, arguments + more
        self.ends = [
            (c["finish_reason"], c.get("stop_reason", c.get("matched_stop")))
            for c in choices
            if c["finish_reason"]
        ]
        assert len({(event["id"], event["created"]) for event in events}) == 1
        assert b'token_ids":[' not in answer.body

    def check(self, right):
        """It is the whole reply, or else the start of it and an error."""
        if self.error:
            assert right.reasoning.startswith(self.reasoning)
            assert right.content.startswith(self.content)
            for (name, arguments), whole in zip(self.calls, right.calls, strict=False):
                assert (name, whole[1].startswith(arguments)) == (whole[0], True)
            return
        assert (self.reasoning, self.content, self.calls) == (
            right.reasoning,
            right.content,
            right.calls,
        )
        assert self.ends == [(right.finish_reason, right.stop_reason)]
        assert self.usage.items() >= right.usage.items()
        if details := self.usage.get("completion_tokens_details"):
            assert details["reasoning_tokens"] == right.reasoning_tokens


def said(answer):
    """All of a stream that a cut must not change."""
    seen = Seen(without_comments(answer))
    counts = {name: n for name, n in (seen.usage or {}).items() if name != "prompt_tokens_details"}
    return seen.error, seen.reasoning, seen.content, seen.calls, seen.ends, counts
