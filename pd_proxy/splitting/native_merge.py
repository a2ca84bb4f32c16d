"""Making one reply to /generate out of its parts' replies. No I/O."""

import msgspec

from pd_proxy.splitting.merge import Merger
from pd_proxy.splitting.parts import Part
from proxy_core.api.choices import DONE_EVENT
from proxy_core.api.events import Event
from proxy_core.api.native_results import Result

_RESULT = msgspec.json.Decoder(Result)


class NativeMerger(Merger):
    """A whole reply is a list of the parts' own, and each event of a stream has an `index`."""

    def __init__(self) -> None:
        super().__init__()
        self._replies: dict[int, bytes] = {}

    def add_reply(self, part: Part, reply: bytes) -> None:
        self._replies[part.index] = reply
        self._add_usage(part, {"usage": _RESULT.decode(reply).counts()})

    def reply(self) -> bytes:
        return b"[%b]" % b",".join(self._replies[index] for index in sorted(self._replies))

    def events(self, part: Part, theirs: Event) -> list[bytes]:
        if theirs.is_error:
            return [theirs.to_bytes()]
        if not (isinstance(result := theirs.parsed, Result) and result.meta_info):
            return []
        if result.finish:
            self._add_usage(part, {"usage": theirs.usage})
        fields = theirs.payload.rstrip().removesuffix(b"}")
        return [b'data: %b,"index":%d}\n\n' % (fields, part.index)]

    def last_events(self) -> bytes:
        return DONE_EVENT
