"""Reading what a request asks of the model beyond plain text, in the words of each route."""

from dataclasses import dataclass
from typing import Any

from engine_sim.api.fields import Refusal, Route, field, schema_error
from engine_sim.phrases import Grammar
from engine_sim.template import Thinking, Tool


@dataclass(frozen=True)
class Features:
    """A request's stop strings, reasoning, tools and grammar."""

    stops: tuple[str, ...]
    includes_stop: bool
    grammar: Grammar | None
    parser: str = ""  # empty if no parser sees this request's output
    thinking: Thinking = Thinking.OFF
    shows_reasoning: bool = True
    tools: tuple[Tool, ...] = ()
    names_a_tool: bool = False

    @property
    def ends_by_itself(self) -> bool:
        return bool(self.grammar or self.tools) or self.thinking is not Thinking.OFF


def read_features(body: dict[str, Any], route: Route, parser: str) -> Features:
    stops = _read_stops(body, "stop_sequences" if route is Route.MESSAGES else "stop")
    includes_stop = field(body, "include_stop_str_in_output", bool, False)
    if not parser or route is Route.COMPLETIONS:
        return Features(stops, includes_stop, _read_format(body))
    choice, name = _read_tool_choice(body)
    tools = () if choice == "none" else _read_tools(body)
    return Features(
        stops,
        includes_stop,
        _read_format(body) or _tool_grammar(body, tools, choice, name),
        parser,
        thinking=_read_thinking(body),
        shows_reasoning=field(body, "include_reasoning", bool, True),
        tools=tools,
        names_a_tool=bool(name),
    )


def _read_stops(body: dict[str, Any], name: str) -> tuple[str, ...]:
    stops = [body[name]] if isinstance(body.get(name), str) else field(body, name, list, [])
    if not all(isinstance(stop, str) for stop in stops):
        raise schema_error(f"body.{name}", "Input should be a valid string")
    if not all(stops):
        raise Refusal("stop cannot contain an empty string.")
    return tuple(stops)


def _read_thinking(body: dict[str, Any]) -> Thinking:
    match body:
        case {"chat_template_kwargs": {"enable_thinking": bool(is_on)}}:
            return Thinking.ON if is_on else Thinking.OFF
        case {"chat_template_kwargs": {"thinking": True}}:
            return Thinking.ALREADY_OPEN
        case {"reasoning_effort": str(effort)} | {"reasoning": {"effort": str(effort)}}:
            return Thinking.OFF if effort == "none" else Thinking.ON
        case {"thinking": {"type": "enabled" | "adaptive"}}:
            return Thinking.ON
    return Thinking.OFF


def _read_format(body: dict[str, Any]) -> Grammar | None:
    match body:
        case (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
            | {"text": {"format": {"type": "json_schema", "schema": schema}}}
            | {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
            | {"structured_outputs": {"json": dict(schema)}}
        ):
            return Grammar(schema)
        case {"response_format": {"type": "json_object"}} | {
            "text": {"format": {"type": "json_object"}}
        }:
            return Grammar({"type": "object"})
    return None


def _read_tool_choice(body: dict[str, Any]) -> tuple[str, str]:
    """Return the kind of choice, and the name of the tool if the choice names one."""
    match body.get("tool_choice"):
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return "required", name
        case {"type": "any"}:
            return "required", ""
        case {"type": str(choice)} | str(choice):
            return choice, ""
    return "auto", ""


def _functions(body: dict[str, Any]) -> list[dict[str, Any]]:
    tools = [tool for tool in field(body, "tools", list, []) if isinstance(tool, dict)]
    functions = [field(tool, "function", dict, tool) for tool in tools]
    return [function for function in functions if isinstance(function.get("name"), str)]


def _read_tools(body: dict[str, Any]) -> tuple[Tool, ...]:
    return tuple(
        Tool(one["name"], field(one, "parameters", dict, field(one, "input_schema", dict, {})))
        for one in _functions(body)
    )


def _tool_grammar(
    body: dict[str, Any], tools: tuple[Tool, ...], choice: str, name: str
) -> Grammar | None:
    allowed = [tool for tool in tools if name in ("", tool.name)]
    if choice == "required" and not allowed:
        raise Refusal("`tool_choice` does not match any of the specified `tools`.", "tool_choice")
    is_single = bool(name) or not field(body, "parallel_tool_calls", bool, True)
    is_strict = any(function.get("strict") for function in _functions(body))
    if not (allowed and (choice == "required" or is_single or is_strict)):
        return None
    return Grammar(None, allowed, 1 if is_single else 2, allows_text=choice != "required")
