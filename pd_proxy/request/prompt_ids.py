"""Giving a decoder the prefiller's token ids, so that a long prompt is tokenized once. No I/O.

The client must get the same reply either way, so any doubt leaves the decoder to tokenize.
"""

from typing import NamedTuple

import msgspec
import stringzilla

from pd_proxy.request.assignment import Assignment
from pd_proxy.request.context import RequestContext
from proxy_core.api.events import Event
from proxy_core.endpoints.builds import are_alike
from proxy_core.endpoints.endpoint import Endpoint

# Ids can take several times the bytes of their text.
_LARGEST_BODY, _MOST_GROWTH = 2**23, 8
_IN_A_LIST_OF_IDS = "0123456789, "


class PromptIdRules(NamedTuple):
    """The settings that decide it."""

    fewest_tokens: int  # 0 turns it off
    max_body_size: int
    max_reply_size: int

    def is_long(self, assignment: Assignment) -> bool:
        return 0 < self.fewest_tokens <= assignment.usage.tokens

    def why_never(self, request: RequestContext) -> str:
        """Say what keeps the request from being sent as ids on any route, or "" if nothing does."""
        if request.body.size > min(_LARGEST_BODY, self.max_reply_size / _MOST_GROWTH):
            return "its token ids would be too large"
        return "token ids cannot stand for its media" if request.prompt.has_media else ""

    def is_worth_asking(self, assignment: Assignment, prefiller: Endpoint) -> bool:
        request, decoder = assignment.request, assignment.reservation.rank.endpoint
        if not self.is_long(assignment):
            return False
        family, prompt = request.family, request.prompt
        return (
            request.history.may_send_ids
            and request.sequences.is_one
            and family.requests.has_token_ids(request.route)
            and not (prompt.is_token_ids or request.has_streamed)  # a resume has the ids already
            and all(are_alike(one, other) for one in prefiller.builds for other in decoder.builds)
            and not family.resumes.needs_prompt_text(request.body)
            and not self.why_never(request)
        )

    def usable_ids(self, assignment: Assignment, reply: Event) -> msgspec.Raw | None:
        """Return the ids in the prefiller's reply, if the decoder can take them."""
        tokens, ids = assignment.usage.tokens, reply.prompt_ids
        if not ids or reply.prompt_id_count != tokens:
            return None
        if stringzilla.Str(ids).find_first_not_of(_IN_A_LIST_OF_IDS, 1) != len(ids) - 1:
            return None
        return msgspec.Raw(ids) if self.can_send(assignment, len(ids), tokens) else None

    def can_send(self, assignment: Assignment, bytes_of_ids: int, tokens: int) -> bool:
        """An engine checks the lengths as it tokenizes, so ids must not spare it a refusal."""
        request, context = assignment.request, assignment.reservation.rank.endpoint.max_model_len
        try:
            _, limit = request.route.stated_limit(request.body) or ("", 1)
        except ValueError:
            return False
        lowers_limit = request.family.probes.lowers_limit(assignment.build.version)
        needed = max(tokens + 1, limit) if lowers_limit else tokens + limit
        is_small_enough = assignment.exchange.body.size + bytes_of_ids <= self.max_body_size
        return needed <= context and is_small_enough
