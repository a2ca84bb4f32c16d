"""The fields of a Responses request that its response object repeats."""

from typing import Any

from engine_sim.api import responses_tools
from engine_sim.api.fields import field
from engine_sim.api.versions import Version

Json = dict[str, Any]

_AS_GIVEN = (
    *("instructions", "metadata", "max_tool_calls", "prompt", "service_tier", "top_logprobs"),
    *("truncation", "user"),
)
_NUMBERS = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_OF_ANY_CALLABLE = ("allowed_callers", "async", "defer_loading", "description")
# vLLM writes null for each of these that the request left out.
_OPTIONAL = {
    "function": ("parameters", "strict", *_OF_ANY_CALLABLE, "output_schema"),
    "custom": (*_OF_ANY_CALLABLE, "format"),
    "web_search": (
        *("external_web_access", "filters", "image_settings", "search_content_types"),
        *("search_context_size", "user_location"),
    ),
    "json_schema": ("description", "strict"),
    "reasoning": ("context", "effort", "experimental", "generate_summary", "mode", "summary"),
    "text": ("format", "verbosity"),
}


def echoed(body: Json, version: Version) -> Json:
    if not version.serves_agents:
        return _given(body, ("metadata", "tools"))
    echo = _given(body, _AS_GIVEN)
    echo |= {name: float(body[name]) for name in _NUMBERS if _is_number(body.get(name))}
    for name in _given(body, ("reasoning", "text")):
        echo[name] = _filled(field(body, name, dict, {}), name)
    if "text" in echo:
        echo["text"]["format"] = _typed(echo["text"]["format"])
    return echo | {
        "parallel_tool_calls": field(body, "parallel_tool_calls", bool, True),
        "tool_choice": responses_tools.tool_choice(body, version),
        "tools": list(map(_typed, field(body, "tools", list, []))),
    }


def _given(body: Json, names: tuple[str, ...]) -> Json:
    return {name: body[name] for name in names if body.get(name) is not None}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**64


def _typed(value: object) -> object:
    """Fill in a tool or a format."""
    if not isinstance(value, dict):
        return value
    if value.get("type") == "namespace":
        return value | {"tools": list(map(_typed, field(value, "tools", list, [])))}
    return _filled(value, str(value.get("type")))


def _filled(value: Json, kind: str) -> Json:
    return value | {name: None for name in _OPTIONAL.get(kind, ()) if name not in value}
