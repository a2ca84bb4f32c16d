"""The order in which filters see a reply. Add a new filter to this list. No I/O."""

import msgspec

from pd_proxy.filters.base import Filter
from pd_proxy.filters.transfer_params import HideTransferParams
from pd_proxy.request.context import RequestContext
from proxy_core.http.body import RAW_FIELDS
from proxy_core.http.messages import Reply
from proxy_core.relay.stream import ParsedReply

_HIDE_TRANSFER_PARAMS = HideTransferParams()


def filters_for(
    request: RequestContext,
    withholding: Filter | None = None,
    call_buffer: Filter | None = None,
    transcript: Filter | None = None,
    prompt_usage: Filter | None = None,
) -> list[Filter]:
    """Return them for one reply, in order from the engine to the client."""
    filters = [
        withholding,  # keeps events back while a suspension is prepared
        call_buffer,  # keeps a tool call back until it is whole
        transcript,  # notes what the client gets, and hides the token ids
        prompt_usage,  # corrects the count of cached tokens
        _HIDE_TRANSFER_PARAMS,
        request.merge,  # makes a part's events those of the whole request
        request.usage_tap,
        request.keep_alive,
    ]
    return list(filter(None, filters))


def filtered_reply(
    request: RequestContext, reply: ParsedReply, prompt_usage: Filter | None = None
) -> Reply:
    for one in filters_for(request, prompt_usage=prompt_usage):
        one.on_reply(reply.event)
    if not reply.event.is_changed:
        return reply
    # A reply that we have changed has no spaces between its fields, as an engine's has none.
    return Reply(reply.head, msgspec.json.encode(RAW_FIELDS.decode(reply.event.to_bytes())))
