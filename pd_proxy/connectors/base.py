"""What the front door asks of a KV connector. A connector does no I/O."""

from collections.abc import Callable
from enum import Enum, auto

import msgspec

from pd_proxy.legs.failure import Failure
from proxy_core.api.events import Event
from proxy_core.endpoints.builds import have_same_weights
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.family import EngineFamily
from proxy_core.family.requests import Json
from proxy_core.http.patch import Patch
from registry.address import Address

_NO_REPLY = Event(b"")

# Given the prefiller's reply, it changes the decoder's. May raise one of ODD_EVENT.
Mender = Callable[[Json, Json], None]


class HandoffMode(Enum):
    """The order in which the two legs run."""

    PREFILL_FIRST = auto()  # prefill, then decode
    GATED = auto()  # prefill, wait until the prefiller reports that its KV is stored, decode
    TOGETHER = auto()  # open the decode leg, and then at once the prefill leg
    DECODE_FIRST = auto()  # open the decode leg, and prefill when the decoder calls back


class HandoffFacts(msgspec.Struct, frozen=True):
    """What is known about one hand-off at the moment when a connector is asked for a patch."""

    id: str  # random, and new for each attempt
    exchange: Exchange
    decoder: Rank
    # Only DECODE_FIRST asks for the decode patch before it has a prefiller.
    chosen_prefiller: Rank | None = None
    prefill_number: int = 0  # how many prompts the prefiller has been given, with this one
    bootstrap: bytes = b""  # with `needs_bootstrap`, the answer of the prefiller's server
    callback_url: str = ""  # in DECODE_FIRST, where the decoder is to call back
    callback: bytes = b""  # in DECODE_FIRST, what the decoder posted there
    prefill_reply: Event = _NO_REPLY  # in PREFILL_FIRST and GATED, for the decode patch

    @property
    def prefiller(self) -> Rank:
        assert self.chosen_prefiller is not None
        return self.chosen_prefiller

    def with_reply(self, prefill_reply: Event) -> "HandoffFacts":
        return msgspec.structs.replace(self, prefill_reply=prefill_reply)

    def unusable(self, why: str) -> Failure:
        """Return the error for a prefiller that said 200, but not what the connector expects."""
        message = f"{self.prefiller.endpoint.label} {why}"
        return Failure(ProxyError(502, message, cause=Cause.FAILED), self.prefiller)


class Connector:
    """One way of handing KV from a prefiller to a decoder, as the proxy sees it."""

    family: EngineFamily | None = None  # of its engines, or None if any will do
    mode = HandoffMode.PREFILL_FIRST
    has_prefill_stage = True
    # Whether a decoder that is sent the plain request computes the prompt for itself.
    decoder_can_prefill = True
    # Whether the decode leg may be opened before the prefill has finished.
    decoder_can_wait = False
    # Whether a decoder's usage has the count of tokens that its prefiller had cached.
    decoder_reports_prefill = False
    # Whether KV is found by its content, so that one prefill serves a list and all its samples.
    finds_kv_by_content = False
    # Whether KV is kept under a hash of its tokens, where it outlasts its request and its engine.
    # Otherwise a decoder copies it by position, whatever its own prompt is.
    has_store = False
    # Whether that hash may leave `cache_salt` out.
    store_may_ignore_salt = False
    # Whether a decoder pulls only from the prefillers in its own settings, and fails silently.
    has_fixed_peers = False
    # Whether the prefiller sends the KV to one decode rank. Then only that rank can use it, and
    # the rank must get no request without a prefill, not even an idle one.
    binds_decode_rank = False
    # Whether the prefiller's side channel is a bootstrap server, which must be asked first.
    needs_bootstrap = False
    # Whether a decoder reads whatever is in the blocks that it is told of, even another prompt.
    can_read_expired_kv = False
    # How many seconds an engine keeps KV for a hand-off that does not finish. 0 if it keeps none.
    kv_lease = 0.0
    # KV moves in whole units of this many tokens, and the decoder computes the rest.
    kv_unit = 1
    # The default wait for a callback or a report, in seconds.
    signal_timeout = 0.0

    def prefill_patch(self, facts: HandoffFacts) -> Patch:
        """Say how the prefill leg differs from the client's request."""
        raise NotImplementedError

    def decode_patch(self, facts: HandoffFacts) -> Patch | None:
        """Say how the decode leg differs. None means that the prefiller handed nothing over."""
        raise NotImplementedError

    def reply_mender(self, exchange: Exchange) -> Mender | None:
        """Say how a decoder's reply gets what only the prefiller's has. May raise a 400."""
        return None

    def lease_terms(self, prefillers_version: str) -> tuple[float, bool]:
        """Return the lease's seconds, and whether a decoder renews it while the request waits."""
        return self.kv_lease, False

    def reported_lease(self, facts: HandoffFacts) -> tuple[float, bool] | None:
        """Return the seconds in the prefiller's reply, and whether a decoder checks them itself."""
        return None

    def needs_rank_header(self, facts: HandoffFacts) -> bool:
        """Say whether the hand-off fails unless the prefiller uses the rank that we name."""
        return False

    def objection(self, endpoint: Endpoint) -> str:
        """Say why this connector cannot work with the endpoint, or "" if it can."""
        # In these two ways of handing KV over, we cannot steer a DP proxy to a matching rank.
        is_blind = self.binds_decode_rank or self.mode is HandoffMode.DECODE_FIRST
        builds = endpoint.builds if is_blind and endpoint.is_node else ()
        if not all(have_same_weights(one, other) for one in builds for other in builds):
            same = "the same revision, or else the same model root"
            return f"with this connector, all the ranks of a DP proxy must have {same}"
        return ""

    def side_channels(self, prefiller: Endpoint) -> list[Address]:
        """Return where decoders find this prefiller, if the proxy has to tell them."""
        return []
