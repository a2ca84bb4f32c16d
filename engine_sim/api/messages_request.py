"""The fields of a Messages request that vLLM turns into other fields of a chat."""

from typing import Any

from engine_sim.api.fields import field


def in_chat_terms(body: dict[str, Any]) -> dict[str, Any]:
    more: dict[str, Any] = {}
    if effort := field(field(body, "output_config", dict, {}), "effort", str, ""):
        more["reasoning_effort"] = effort
    if field(body, "thinking", dict, {}).get("type") == "disabled":
        more["reasoning_effort"] = "none"
    choice = body.get("tool_choice")
    if isinstance(choice, dict) and field(choice, "disable_parallel_tool_use", bool, False):
        more["parallel_tool_calls"] = False
    return body | more
