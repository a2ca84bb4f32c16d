"""What a family says about serving another API's stream on its chat route, which can be resumed.

An engine renders the request to token ids. The decoder gets a chat with those ids as its prompt,
and a writer turns that chat's events into the client's. docs/architecture.md has the whole way.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import msgspec

from proxy_core.api.events import Event
from proxy_core.api.route import Route
from proxy_core.family.requests import Json
from proxy_core.http.body import RequestBody


class Untranslatable(Exception):
    """The request keeps its own route. The message says why, and never quotes a value."""


class Rendering(NamedTuple):
    """What an engine has made of a request."""

    ids: msgspec.Raw
    fields: Mapping[str, msgspec.Raw]  # of the reply that brought them


class Writer(Protocol):
    """Writes one chat's stream in another API. It has one state for both ways in."""

    events_written: int  # if the API numbers them

    def write(self, event: Event) -> bytes:
        """Return the events for one of the chat's. Raises one of ODD_EVENT."""

    def write_token(self, packed_note: bytes) -> bytes:
        """Return the same for an ordinary token, framed as an HTTP chunk. It never raises."""


class Translator(Protocol):
    """Does that for one API. `version` is the decoder's."""

    # The route that only renders. Without one, the ids come in the reply to a one-token request
    # that has the fields `ASKING_FOR_IDS`.
    RENDER_ROUTE: Route | None
    ASKING_FOR_IDS: Mapping[str, object]

    def check_ids(self, body: RequestBody, version: str) -> None:
        """Raise Untranslatable if the reply could differ when the prompt comes as token ids."""

    def read_rendering(self, reply: bytes) -> Rendering | None: ...

    def chat_fields(self, body: RequestBody) -> Json:
        """Return those that the request alone decides. Raises Untranslatable."""

    def translate(
        self, body: RequestBody, rendering: Rendering, version: str, prompt: int, room: float
    ) -> tuple[Json, Writer]:
        """Return the chat's other fields, and its writer. Raises Untranslatable.

        The prompt has `prompt` tokens, and the context leaves `room` for the reply.
        """
