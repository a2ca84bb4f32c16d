"""The order in which filters see a reply. No I/O."""

import msgspec

from pd_proxy.filters.base import Filter
from pd_proxy.filters.keep_alive import KeepAlive
from pd_proxy.filters.model_name import ModelName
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
    writing: Filter | None = None,
    prompt_usage: Filter | None = None,
) -> list[Filter]:
    """Return them all, in order from the engine to the client. Each part has its own list."""
    filters = [
        withholding,  # keeps events back while a suspension is prepared
        call_buffer,  # keeps a tool call back until it is whole
        transcript,  # notes what the client gets, and hides the token ids
        writing,  # turns a chat's events into those of the client's API
        prompt_usage,  # corrects the count of cached tokens
        _HIDE_TRANSFER_PARAMS,
        request.merge,  # makes a part's events those of the whole request
        *request.client_filters,
    ]
    return list(filter(None, filters))


def add_client_filters(request: RequestContext, keep_alive_interval: float) -> None:
    """Make the last filters, which see the reply once, as the client gets it. Add new ones here."""
    keep_alive = None
    if request.is_streamed and request.route.generates:
        keep_alive = KeepAlive(request.outlet, request.claim, keep_alive_interval)
    is_named = request.route.names_asked_model and request.model_name
    model_name = ModelName(request.model_name) if is_named else None
    request.show_through([model_name, request.usage_tap, keep_alive], keep_alive)


def filtered_reply(
    request: RequestContext, reply: ParsedReply, prompt_usage: Filter | None = None
) -> Reply:
    for one in filters_for(request, prompt_usage=prompt_usage):
        if one is request.merge:
            break  # the rest will see the merged reply
        one.on_reply(reply.event)
    if not reply.event.is_changed:
        return reply
    # A reply that we have changed has no spaces between its fields, as an engine's has none.
    return Reply(reply.head, msgspec.json.encode(RAW_FIELDS.decode(reply.event.to_bytes())))
