"""What the model says: reasoning, prose, tool calls and JSON, one token at a time."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from engine_sim.language import tokenize
from engine_sim.template import Tool
from engine_sim.vocabulary import CALL, END_CALL, END_THINK, THINK, spell

Tokens = Iterator[int]

_SPLIT_CHARACTERS = (" 🌧", " 晴", "é")
_PUNCTUATION = (".\n", ", ", "\n\n")
_ANY_OBJECT: dict[str, object] = {"answer": {"type": "string"}}
_DEEPEST_VALUE = 8
[_QUOTED_WORD] = tokenize(' "idle"')  # a JSON string cannot hold it as it is


@dataclass(frozen=True)
class Grammar:
    """A constraint on what follows the reasoning: JSON that fits `schema`, or else tool calls."""

    schema: object = None
    tools: Sequence[Tool] = ()
    most_calls: int = 2
    allows_text: bool = False


class Phrases:
    """Generates each part of a reply lazily, so that every choice sees all the tokens before it.

    `roll(n)` gives a number below n, and `word()` gives a word. Both depend only on those tokens.
    """

    def __init__(self, roll: Callable[[int], int], word: Callable[[], int]) -> None:
        self._roll = roll
        self._word = word

    def reasoning(self) -> Tokens:
        yield THINK
        yield from spell("\n")
        yield from self._prose(8 + self._roll(12), _PUNCTUATION)
        yield from spell(".\n")
        yield END_THINK

    def answer(self, tools: Sequence[Tool], has_reasoned: bool) -> Tokens:
        if has_reasoned:
            yield from spell("\n\n")
        if tools:
            yield from self.constrained(Grammar(tools=tools, allows_text=True))
        else:
            yield from self._prose(8 + self._roll(12), _PUNCTUATION)
            yield from spell(".")

    def constrained(self, grammar: Grammar) -> Tokens:
        if not grammar.tools:
            yield from self._value(grammar.schema, 0)
            return
        if grammar.allows_text and self._roll(2):
            yield from self._prose(2 + self._roll(4), _PUNCTUATION)
            yield from spell(".\n")
        yield from self._call(grammar.tools)
        if self._roll(grammar.most_calls):
            yield from spell("\n")
            yield from self._call(grammar.tools)

    def _prose(self, length: int, punctuation: Sequence[str]) -> Tokens:
        for _ in range(length):
            yield self._word()
            if (extra := self._roll(20)) < len(extras := (*_SPLIT_CHARACTERS, *punctuation)):
                yield from spell(extras[extra])

    def _call(self, tools: Sequence[Tool]) -> Tokens:
        tool = tools[self._roll(len(tools))]
        yield CALL
        yield from spell(f'\n{{"name": {json.dumps(tool.name)}, "arguments": ')
        yield from self._value(tool.schema | {"type": "object"}, 0)
        yield from spell("}\n")
        yield END_CALL

    def _value(self, schema: object, depth: int) -> Tokens:
        match schema if depth < _DEEPEST_VALUE else {"type": "null"}:
            case {"const": constant}:
                yield from spell(json.dumps(constant))
            case {"enum": [*options]} if options:
                yield from spell(json.dumps(options[self._roll(len(options))]))
            case {"type": "object", "properties": dict(properties)} if properties:
                yield from self._object(properties, depth)
            case {"type": "object"}:
                yield from self._object(_ANY_OBJECT, depth)
            case {"type": "array", **rest}:
                for opening in ("[", ", "):
                    yield from spell(opening)
                    yield from self._value(rest.get("items"), depth + 1)
                yield from spell("]")
            case {"type": "integer" | "number"}:
                yield from spell(str(self._roll(1000)))
            case {"type": "boolean"}:
                yield from spell(("false", "true")[self._roll(2)])
            case {"type": "null"}:
                yield from spell("null")
            case _:
                yield from self._string()

    def _object(self, properties: dict[str, object], depth: int) -> Tokens:
        for number, (name, schema) in enumerate(properties.items()):
            yield from spell(f"{', ' if number else '{'}{json.dumps(name)}: ")
            yield from self._value(schema, depth + 1)
        yield from spell("}")

    def _string(self) -> Tokens:
        yield from spell('"')
        for token in self._prose(2 + self._roll(3), ()):
            yield from spell(r" \"idle\"") if token == _QUOTED_WORD else (token,)
        yield from spell('"')
