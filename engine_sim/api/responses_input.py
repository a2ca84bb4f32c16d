"""Turning the items of a Responses request that have no role into turns of a conversation."""

from typing import Any

from engine_sim.api.fields import schema_error
from engine_sim.api.versions import Version


def with_roles(body: dict[str, Any], version: Version) -> dict[str, Any]:
    if not isinstance(items := body.get("input"), list):
        return body
    return body | {"input": [_turn(item, version) for item in items]}


def _turn(item: object, version: Version) -> object:
    """Ids are left out, as in most templates, so that random ones do not change the reply."""
    match item:
        case {"type": "reasoning", **rest}:
            return {"role": "reasoning", "content": rest.get("content") or rest.get("summary")}
        case {"type": "function_call", "name": name, "arguments": text, **rest} | {
            "type": "custom_tool_call",
            "name": name,
            "input": text,
            **rest,
        }:
            return {"role": "call", "content": [rest.get("namespace") or "", name, text]}
        case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
            return {"role": "tool", "content": output}
        case {"type": "agent_message", "content": list(parts)} if version.has_agent_messages:
            return {"role": "user", "content": parts}
        case {"type": "agent_message"}:
            raise schema_error("body.input", "Input should be a valid input item")
    return item
