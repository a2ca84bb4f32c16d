"""Requests that reason and call tools, and a client's view of their replies."""

from engine_sim.oracle import right_reply
from tests.support.rig import CHAT

DERENDER = "/v1/chat/completions/derender"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
THINKS = {"chat_template_kwargs": {"enable_thinking": True}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}]}


def chat(text="a", **fields):
    turns = [{"role": "user", "content": text}]
    return {"messages": turns, "stream": True, "return_token_ids": True} | fields


def continued(body, right, cut):
    ids = right.prompt_token_ids + right.token_ids[:cut]
    return body | {"kv_transfer_params": {"prompt_token_ids": ids}}


def find_chat(config, accept, **fields):
    """The first of many chats whose right reply is accepted, and that reply."""
    bodies = (chat(f"q{number}", **fields) for number in range(200))
    replies = ((body, right_reply(CHAT, body, config)) for body in bodies)
    return next((body, right) for body, right in replies if accept(right))


def choices(answer):
    return [choice for event in answer.events[:-1] for choice in event["choices"]]


def seen(choices):
    """The reasoning, content, calls and finish reason that a client puts together."""
    deltas, calls = [choice.get("delta") or choice.get("message") or {} for choice in choices], []
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls", ())):
        if piece.get("id"):
            calls.append((piece["function"]["name"], ""))
        calls[-1] = (calls[-1][0], calls[-1][1] + (piece["function"].get("arguments") or ""))
    texts = ("".join(one.get(name) or "" for one in deltas) for name in ("reasoning", "content"))
    return (*texts, calls, choices[-1]["finish_reason"])


def expected(right):
    return right.reasoning, right.content, right.calls, right.finish_reason
