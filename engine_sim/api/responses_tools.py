"""The tools of a Responses request, which the model sees as plain functions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from engine_sim.api.fields import Refusal, field
from engine_sim.api.versions import Version

Json = dict[str, Any]

_CUSTOM_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}}


class Callee(NamedTuple):
    """A tool as its client knows it."""

    name: str | None
    namespace: str | None = None
    is_custom: bool = False


def hoisted(body: Json) -> Json:
    """Move the tools that `additional_tools` items declare from `input` to `tools`."""
    if not isinstance(body.get("input"), list):
        return body
    items, tools = [], field(body, "tools", list, [])
    for item in body["input"]:
        match item:
            case {"type": "additional_tools", "tools": list(more)}:
                tools = _merged(tools, more)
            case {"type": "additional_tools"}:
                raise Refusal("An `additional_tools` item needs a list of `tools`.", "input")
            case _:
                items.append(item)
    return body | {"input": items, "tools": tools or body.get("tools")}


def callees(body: Json, version: Version) -> dict[str, Callee]:
    """Return each tool under the name by which the model calls it."""
    return {name: callee for name, callee, _ in _callable(body, version)}


def as_functions(body: Json, version: Version) -> Json:
    """Return the request with only functions for tools, and their full names in its choice."""
    functions = [
        {"name": name, "parameters": _CUSTOM_SCHEMA} if callee.is_custom else tool | {"name": name}
        for name, callee, tool in _callable(body, version)
    ]
    return body | {"tools": functions, "tool_choice": tool_choice(body, version)}


def tool_choice(body: Json, version: Version) -> object:
    choice = body.get("tool_choice") or "auto"
    if choice == "auto" and not body.get("tools"):
        return "none"
    known = callees(body, version)
    match choice:
        case {"name": str(name)} if name not in known:
            full_names = [full for full, callee in known.items() if callee.name == name]
            if len(full_names) != 1:
                problem = "is in several namespaces" if full_names else "is not among the tools"
                raise Refusal(f"The chosen tool '{name}' {problem}.", "tool_choice")
            return {**body["tool_choice"], "name": full_names[0]}
    return choice


def _callable(body: Json, version: Version) -> Iterator[tuple[str, Callee, Json]]:
    for tool in field(body, "tools", list, []):
        match tool:
            case {"type": "namespace", "name": str(space), "tools": list(members)}:
                for member in members:
                    match member:
                        case {"type": "function" | "custom" as kind, "name": str(name)}:
                            callee = Callee(name, space, kind == "custom")
                            if version.has_all_custom_tools or not callee.is_custom:
                                yield f"{space}__{name}", callee, member
            case {"type": "custom", "format": {"type": "grammar"}} if (
                not version.has_all_custom_tools
            ):
                raise Refusal("This version takes no custom tool with a grammar format.", "tools")
            case {"name": str(name)} | {"function": {"name": str(name)}}:
                yield name, Callee(name, None, tool.get("type") == "custom"), tool


def _merged(tools: list[Any], more: list[Any]) -> list[Any]:
    """A tool replaces an earlier one of its type and name. Two such namespaces are joined."""
    merged = list(tools)
    for tool in more:
        keys = list(map(_key, merged))
        if (key := _key(tool)) is None or key not in keys:
            merged.append(tool)
            continue
        at = keys.index(key)
        match merged[at], tool:
            case {"tools": list(old)}, {"type": "namespace", "tools": list(new)}:
                merged[at] = tool | {"tools": _merged(old, new)}
            case _:
                merged[at] = tool
    return merged


def _key(tool: object) -> tuple[object, object] | None:
    return (tool.get("type"), tool["name"]) if isinstance(tool, dict) and "name" in tool else None
