"""How a front door asks a DP proxy about the ranks that have its requests. See docs/wire.md.

The two share no clock, so the answer gives ages.
"""

import math
from typing import Annotated

import msgspec

from proxy_core.endpoints.activity import NEVER, Liveness

PATH = "/signs"


class Question(msgspec.Struct):
    """The body of POST /signs."""

    streamed: dict[str, bool]  # by each request's X-Request-Id
    within: Annotated[float, msgspec.Meta(ge=0)]  # how long to wait for the ranks' metrics


class Ages(msgspec.Struct):
    """How many seconds ago each part of a `Liveness` was seen. Null means that it has not been."""

    received: float | None = None
    stepped: float | None = None
    nothing_waited: float | None = None

    @classmethod
    def of(cls, liveness: Liveness, now: float) -> "Ages":
        return cls(*(now - at if math.isfinite(at) else None for at in liveness))

    def liveness(self, asked_at: float) -> Liveness:
        """The answer was made after we asked, so these times are early, which is the safe side."""
        return Liveness(
            math.inf if self.received is None else asked_at - self.received,
            NEVER if self.stepped is None else asked_at - self.stepped,
            NEVER if self.nothing_waited is None else asked_at - self.nothing_waited,
        )
