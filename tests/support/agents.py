"""The requests of Claude Code and Codex, and comparing streams on their two routes."""

import json
import re

from tests.support.replies import FIXTURES, LAST_EVENTS

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "unit": {"type": "string"}}}
WEATHER = {
    MESSAGES: {"name": "get_weather", "input_schema": CITY},
    RESPONSES: {"type": "function", "name": "get_weather", "parameters": CITY},
}
_RANDOM = ("id", "item_id", "call_id", "signature", "created_at")
# These depend on what an engine has cached.
_OF_THE_CACHE = re.compile(r"cache|input_tokens")


def captured(model="simulated"):
    """Return each captured request's target and body, by its name."""
    return {
        f"{client}: {one['name']}": (one["target"], one["body"] | {"model": model})
        for client in ("claude-code", "codex")
        for one in map(
            json.loads, (FIXTURES / "agents" / f"{client}.jsonl").read_text().splitlines()
        )
    }


def ask(path, prompt="a", limit=200, model="simulated", thinks=True, **fields):
    """Build a greedy streamed request."""
    body = {"model": model, "stream": True, "temperature": 0}
    if path == RESPONSES:
        body |= {"input": prompt, "max_output_tokens": limit}
        return body | ({"reasoning": {"effort": "low"}} if thinks else {}) | fields
    body |= {"messages": [{"role": "user", "content": prompt}], "max_tokens": limit}
    return body | ({"thinking": {"type": "adaptive"}} if thinks else {}) | fields


def error_in(answer):
    errors = [event["error"]["message"] for event in answer.events if event["type"] == "error"]
    return errors[0] if errors else None


def put_together(answer):
    """Return the reasoning, the text and the calls of a stream, as far as it has come."""
    reasoning, text, calls = "", "", []
    for event in answer.events:
        is_added = event["type"] == "response.output_item.added"
        opened = event["item"] if is_added else event.get("content_block")
        if opened and "name" in opened:
            calls.append((opened["name"], ""))
        holder, key = _text_in(event)
        kind = event["type"] if key == "delta" else key or ""
        if kind in ("thinking", "response.reasoning_text.delta"):
            reasoning += holder[key]
        elif kind in ("text", "response.output_text.delta"):
            text += holder[key]
        elif holder:
            calls[-1] = calls[-1][0], calls[-1][1] + holder[key]
    return reasoning, text, calls


def comparable(answer):
    """Return a whole stream's events. Each random id is numbered, so that reuse still shows."""
    assert answer.status == 200, answer.body
    assert answer.events[-1]["type"] in LAST_EVENTS, answer.events[-2:]
    names = re.findall(r"^event: (.*)$", answer.body.decode(), re.M)
    assert names == [event["type"] for event in answer.events]
    numbers = {}

    def plain(value, key=""):
        if key in _RANDOM and isinstance(value, str | int):
            return numbers.setdefault(value, len(numbers))
        if key == "usage" and value:
            prompt = sum(n for name, n in value.items() if name.endswith("input_tokens"))
            return {name: n for name, n in value.items() if not _OF_THE_CACHE.search(name)}, prompt
        if isinstance(value, dict):
            return {name: plain(value[name], name) for name in sorted(value)}
        return [plain(one) for one in value] if isinstance(value, list) else value

    return plain(answer.events)


def content(answer):
    """The same, with each run of deltas as one, since a resume may cut the text elsewhere."""
    events = comparable(answer)
    numbers = [event.pop("sequence_number") for event in events if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))
    joined = []
    for event in events:
        holder, key = _text_in(event)
        text = holder.pop(key) if holder else None
        if holder and joined[-1][0] == event:
            joined[-1][1] += text
        else:
            joined.append([event, text])
    return joined


def _text_in(event):
    if event["type"].endswith(".delta"):
        return event, "delta"
    delta = event["delta"] if event["type"] == "content_block_delta" else {}
    key = next((name for name in ("text", "thinking", "partial_json") if name in delta), None)
    return (delta, key) if key else (None, None)
