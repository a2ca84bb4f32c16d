"""What a parser makes of some text."""

from dataclasses import dataclass, field


@dataclass
class CallPiece:
    """A part of a tool call. Only a call's first part has an id and a name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str | None = None


@dataclass
class Delta:
    reasoning: str | None = None
    content: str | None = None
    calls: list[CallPiece] = field(default_factory=list)
