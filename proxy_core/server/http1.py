"""Writing the head of an HTTP/1 reply, for which h11 would check every header three times."""

import re

import h11
from hypercorn.events import RawData
from hypercorn.protocol.events import Event, Response
from hypercorn.protocol.h11 import H11Protocol

from proxy_core.http.messages import Headers

# These are all that h11 needs to see. It frames the body by them, and keeps or ends the connection.
_FRAMING = frozenset([b"content-length", b"transfer-encoding", b"connection"])
_STREAM = h11.Response(status_code=200, headers=[])
_NAMES = re.compile(rb"[-!#$%&'*+.^_`|~0-9a-z]*")
_NOT_IN_VALUES = re.compile(rb"[\0\n\v\f\r]")


class QuickH11Protocol(H11Protocol):
    """Has h11 write the status and the framing of a reply, and adds the other headers itself."""

    async def stream_send(self, event: Event) -> None:
        if (
            type(event) is Response
            and event.status_code == 200
            and self.connection.our_state is h11.SEND_RESPONSE
            and _are_valid(event.headers)
        ):
            await self.send(RawData(self._head(event.headers)))
        else:
            await super().stream_send(event)

    def _head(self, headers: Headers) -> bytes:
        framing, lines = [], []
        for pair in (*headers, *self.config.response_headers("h11")):
            if pair[0] in _FRAMING:
                framing.append(pair)
            else:
                lines.append(b"%b: %b\r\n" % pair)
        response = h11.Response(status_code=200, headers=framing) if framing else _STREAM
        status, _, rest = self.connection.send(response).partition(b"\r\n")
        return b"%b\r\n%b%b" % (status, b"".join(lines), rest)


def _are_valid(headers: Headers) -> bool:
    """Say whether h11 would take these headers, with their names already in lower case."""
    names, values = zip(*headers, strict=True) if headers else ((), ())
    return bool(
        all(names)
        and _NAMES.fullmatch(b"".join(names))
        and not _NOT_IN_VALUES.search(b"".join(values))
    )
