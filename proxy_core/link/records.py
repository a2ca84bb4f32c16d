"""The link's messages. Each is a version and a batch of records, in msgpack. See docs/link.md."""

from http import HTTPStatus

import msgspec

from proxy_core.errors import ProxyError
from proxy_core.http.messages import Headers

VERSION = 1
# A sender stops when this many of a body's bytes are unacknowledged. That bounds every queue.
WINDOW = 256 * 1024


class _Record(msgspec.Struct, array_like=True, gc=False):
    """A record is an array on the wire: its tag, then its fields in order."""


class Hello(_Record, tag=0):
    """The PD proxy sends this first, and the DP proxy answers with its own incarnation."""

    incarnation: str


class Ping(_Record, tag=1):
    """Tests whether the PD proxy is still connected. It needs no answer."""


class Open(_Record, tag=2):
    """Opens a POST request. The body follows in `Data` records."""

    id: int
    target: bytes
    headers: Headers
    body_size: int


class Head(_Record, tag=3):
    id: int
    status: int
    headers: Headers


class Data(_Record, tag=4):
    id: int
    data: bytes


class Ask(_Record, tag=6):
    """Asks the receiver for a `Credit` of this size, once it has taken the data sent so far."""

    id: int
    size: int


class Credit(_Record, tag=7):
    """Answers an `Ask`, and so lets the sender send this many more bytes."""

    id: int
    size: int


class End(_Record, tag=8):
    id: int


class Fail(_Record, tag=9):
    """Ends one request with an error of the DP proxy's own."""

    id: int
    status: HTTPStatus
    message: str
    cause: str = ""

    @classmethod
    def of(cls, request_id: int, error: ProxyError) -> "Fail":
        return cls(request_id, HTTPStatus(error.status), str(error), error.cause.value)


class Abort(_Record, tag=10):
    id: int


class Tokens(_Record, tag=12):
    """Ordinary tokens of any number of requests, as three columns of equal length."""

    ids: list[int]
    chunks: list[bytes]  # what each client gets, framed as an HTTP chunk
    notes: list[bytes]  # what the front door needs for a resume

    def __post_init__(self) -> None:
        if not len(self.ids) == len(self.chunks) == len(self.notes):
            raise ValueError("the columns of a Tokens record differ in length")


Record = Hello | Ping | Open | Head | Data | Ask | Credit | End | Fail | Abort | Tokens

_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(tuple[int, list[Record]])


def encode(records: list[Record]) -> bytes:
    return _ENCODER.encode((VERSION, records))


def decode(frames: list[bytes]) -> list[Record]:
    """Decode one message. Raises ValueError, with the reason, if it is not valid."""
    if len(frames) != 1:
        raise ValueError(f"{len(frames)} frames instead of one")
    try:
        version, records = _DECODER.decode(frames[0])
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if version != VERSION:
        raise ValueError(f"version {version} instead of {VERSION}")
    return records
