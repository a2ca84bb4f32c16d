"""What the flow asks of a connector. A connector does no I/O."""

from typing import Protocol

from proxy_core.body import RequestBody
from proxy_core.members.engine import Member
from proxy_core.relay.http import Parts


class UnreadablePrefill(Exception):
    """The prefiller said 200, but its reply is not what the connector expects."""


class Connector(Protocol):
    def needs_prefiller(self, body: RequestBody) -> bool:
        """False sends the request straight to a decoder."""

    def request_id(self, unique: str, prefiller: Member, decoder: Member) -> str:
        """The X-Request-Id of both legs."""

    def prefill_body(self, body: RequestBody) -> Parts: ...

    def decode_body(self, body: RequestBody, prefill_reply: bytes) -> Parts | None:
        """None if the prefiller handed nothing over, so that the decoder must start afresh."""
