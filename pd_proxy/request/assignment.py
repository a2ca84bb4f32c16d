"""What is settled about an attempt once it has its decode rank. No I/O."""

import msgspec

from pd_proxy.request.context import RequestContext
from pd_proxy.request.usage import PromptUsage
from pd_proxy.scheduling.placement import Placement
from proxy_core.endpoints.endpoint import Rank
from proxy_core.exchange.exchange import Exchange
from proxy_core.scheduling.load import Reservation
from registry.messages import Build


class Assignment(msgspec.Struct, frozen=True):
    """Both legs of the attempt are given this."""

    request: RequestContext
    exchange: Exchange  # the request's, with the salt of these weights
    reservation: Reservation[Rank]  # on the decoder
    build: Build  # the decoder's
    placement: Placement
    usage: PromptUsage
