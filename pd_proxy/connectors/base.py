"""What the flow asks of a connector. A connector does no I/O."""

from dataclasses import dataclass
from enum import Enum, auto

from pd_proxy.request.legs import KvParams
from proxy_core.endpoints.endpoint import Endpoint, Member, NodeRank
from proxy_core.http.messages import Headers
from registry.address import Address


class HandoffMode(Enum):
    PREFILL_FIRST = auto()
    GATED = auto()  # prefill, wait until the prefiller reports that its KV is stored, decode
    TOGETHER = auto()  # open the decode leg, then at once the prefill leg
    DECODE_FIRST = auto()  # open the decode leg, and prefill when the decoder calls back


class Unusable(Exception):
    """An engine said 200, but not what the connector expects."""


@dataclass(slots=True)
class HandOff:
    """What is known of one hand-off. The flow fills it in as its order goes along."""

    id: str
    decoder: Member
    decode_rank: NodeRank | None  # chosen here, although a DP proxy stands in between
    decode_steering: Headers  # what gets the decode leg to its rank
    prefiller: Member | None = None
    prefill_number: int = 0  # how many prompts the prefiller has been given, with this one
    prefill_rank: int | None = None
    bootstrap: bytes = b""  # the answer of the prefiller's bootstrap server
    callback_url: str = ""
    callback: bytes = b""  # what the decoder posted to that URL
    prefill_reply: bytes = b""

    @property
    def prefill_engine(self) -> Endpoint:
        assert self.prefiller is not None
        return self.prefiller.endpoint


class Connector:
    """As it stands: both legs, one after the other, with no parameters."""

    order = HandoffMode.PREFILL_FIRST
    # Whether a decoder that is sent the plain body computes the prompt for itself.
    decoder_can_prefill = True
    # Whether the decode leg may be opened before the prefill has finished.
    decoder_can_wait = False
    # Whether KV is found by its content, so that one prefill serves a list and all its samples.
    finds_kv_by_content = False
    # Whether the prefiller sends to one rank, which no request without such a prefill may reach.
    binds_decode_rank = False
    # Whether a decoder that gets no parameters has been handed nothing.
    needs_decode_params = False
    # Whether the prefiller's side channel is a bootstrap server, which must be asked first.
    needs_bootstrap = False
    # Whether a decoder reads whatever is in the blocks that it is told of, even another prompt.
    reads_blocks_blindly = False
    # How long an engine keeps KV for a hand-off that does not finish; 0 if it holds none for one.
    kv_lease = 0.0
    # The default wait for a callback or a report, in seconds.
    signal_timeout = 0.0

    def lease_terms(self, prefillers_version: str) -> tuple[float, bool]:
        """The lease's seconds, and whether a decoder renews it while the request waits."""
        return self.kv_lease, False

    def objection(self, endpoint: Endpoint) -> str:
        """Why this connector cannot work with the engine, or "" if it can."""
        return ""

    def side_channels(self, prefiller: Endpoint) -> list[Address]:
        """Where decoders are sent to find this prefiller, if the proxy has to tell them."""
        return []

    def request_id(self, hand_off: HandOff) -> str:
        """The X-Request-Id of both legs."""
        return hand_off.id

    def prefill_rank(self, hand_off: HandOff) -> int | None:
        return hand_off.prefill_rank

    def prefill_params(self, hand_off: HandOff) -> KvParams:
        return None

    def decode_params(self, hand_off: HandOff) -> KvParams:
        return None
