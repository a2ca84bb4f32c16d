"""What an engine says of its own settings. A DP proxy passes on those of its ranks."""

import base64

import msgspec

from proxy_core.http.decoding import decode_or_none


class Traits(msgspec.Struct, frozen=True, omit_defaults=True):
    """The defaults are those of an engine that says nothing."""

    version: str = ""
    root: str = ""  # from where its weights were loaded, if its list of models does not say
    role: str = ""  # "prefill" or "decode" if it can do nothing else, or WHOLE
    bootstrap_port: int = 0
    caches_prefixes: bool = True
    priority_sign: int = 0  # 1 if a lower priority goes first, -1 if a higher, 0 if it takes none
    streams_deltas: bool | None = None  # on /generate, in place of all the output so far
    lacks: frozenset[str] = frozenset()  # the names of abilities

    def as_header(self, family: str) -> str:
        return base64.b64encode(msgspec.json.encode((family, self))).decode()


WHOLE = "whole"  # it serves whole requests, and takes no part in a hand-off
UNKNOWN = Traits()
_SAID = msgspec.json.Decoder(tuple[str, Traits])


def from_header(text: str) -> tuple[str, Traits] | None:
    """Return the name of the family, and the traits."""
    try:
        return decode_or_none(_SAID, base64.b64decode(text))
    except ValueError:
        return None
