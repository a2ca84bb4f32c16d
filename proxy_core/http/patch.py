"""A change to a request on its way to one engine."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from proxy_core.http.body import RequestBody
from proxy_core.http.messages import Parts


class Patch(msgspec.Struct, frozen=True):
    """How one leg differs from the client's request. In `a | b`, the values of `b` win."""

    fields: Mapping[str, Any] = {}  # top-level fields of the body to set
    drop: Sequence[str] = ()  # top-level fields to leave out
    headers: Sequence[tuple[bytes, bytes]] = ()  # headers to add
    request_id: str = ""  # the X-Request-Id, if it is not the exchange's own

    def __or__(self, other: "Patch") -> "Patch":
        return Patch(
            {**self.fields, **other.fields},
            (*self.drop, *other.drop),
            (*self.headers, *other.headers),
            other.request_id or self.request_id,
        )

    def apply(self, body: RequestBody) -> Parts:
        return body.edited(self.fields, self.drop) if self.fields or self.drop else body.whole()


NO_CHANGE = Patch()
