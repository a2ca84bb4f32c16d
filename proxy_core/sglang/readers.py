"""What SGLang adds to each API's replies, and how it shows that it gave a request up."""

from typing import Any

import msgspec

from proxy_core.api import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, messages, responses
from proxy_core.api.events import Abort, Event, LastIds
from proxy_core.api.reader import Reader
from proxy_core.family.choices import Chunk, identity_of
from proxy_core.family.choices_reader import ChoicesReader
from proxy_core.http.body import NULL, RequestBody


class _Extension(msgspec.Struct, gc=False):
    input_ids: msgspec.Raw = NULL
    output_ids: list[msgspec.Raw] | None = None


class _ChatToken(Chunk):
    sglext: _Extension | None = None

    def last_ids(self) -> LastIds | None:
        if not ((said := self.sglext) and said.output_ids and self.choices == []):
            return None
        return LastIds(said.input_ids, said.output_ids[0])


class _ChatEvent(_ChatToken):
    id: Any = None
    created: Any = None
    model: Any = None

    def identity(self) -> dict[str, Any]:
        return identity_of(self)


class _ChoicesReader(ChoicesReader):
    """With `continuous_usage_stats`, every token says how much the prefiller had cached."""

    overstates_cache = False


class _Message(messages.Message):
    def may_be_cut_short(self) -> bool:
        return (self.delta or self).stop_reason == "end_turn"


class _MessagesReader(Reader):
    """SGLang gives `end_turn` as the reason even if a pause has cut the reply."""

    hides_aborts = True


class _Response(responses.Response):
    def abort(self, event: Event, request: RequestBody) -> Abort | None:
        # In a stream, this is an error event.
        return Abort.ABORTED if self.status == "failed" else None


READERS = {route: Reader(route) for route in ROUTES.values()} | {
    COMPLETIONS: _ChoicesReader(COMPLETIONS),
    CHAT: _ChoicesReader(CHAT, token=_ChatToken, event=_ChatEvent),
    MESSAGES: _MessagesReader(MESSAGES, _Message),
    RESPONSES: Reader(RESPONSES, _Response),
}
