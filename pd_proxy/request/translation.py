"""What is known about serving one request from its token ids, and as a chat if it may be. No I/O.

Each attempt starts on the request's own route, and only its decode leg becomes a chat. So whatever
goes wrong before the first output, the request can still be served as the client sent it.
"""

from typing import NamedTuple

from proxy_core.family.translation import Rendering, Translator
from proxy_core.http.body import RequestBody
from registry.messages import Build


class Rendered(NamedTuple):
    """A rendering that has been checked."""

    rendering: Rendering
    tokens: int
    build: Build  # of the decoder that it was made for; other weights may have another template


class Translation:
    """It outlasts the request's attempts."""

    rendered: Rendered | None = None  # until the first output

    def __init__(
        self, translator: Translator, chat: RequestBody | None, wants_ids: bool, why_not: str = ""
    ) -> None:
        """Without a `chat` it keeps its own route, where ids can still save work."""
        self.translator, self.chat, self.wants_ids = translator, chat, wants_ids
        self.why_not = why_not  # its last decode leg was no chat, for the log

    def keep(self, rendered: Rendered | None) -> None:
        self.rendered = rendered

    def note_own_route(self, why: str) -> None:
        """That is for this attempt. Another decoder may do better."""
        self.why_not = why if self.chat else self.why_not

    def give_up(self, why: str) -> None:
        self.chat, self.why_not = None, why
