"""Giving a decoder the prefiller's token ids, so that a long prompt is tokenized once. No I/O.

The client must get the same reply either way, so any doubt leaves the decoder to tokenize.
"""

from typing import NamedTuple

import msgspec
import stringzilla

from pd_proxy.request.assignment import Assignment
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

    def is_worth_asking(self, assignment: Assignment, prefiller: Endpoint) -> bool:
        request, decoder = assignment.request, assignment.reservation.rank.endpoint
        if not 0 < self.fewest_tokens <= assignment.usage.tokens:
            return False
        family, prompt = request.family, request.prompt
        return (
            request.history.may_send_ids
            and request.sequences.is_one
            and family.requests.has_token_ids(request.route)
            and not (prompt.is_token_ids or request.has_streamed)  # a resume has the ids already
            and request.body.size <= min(_LARGEST_BODY, self.max_reply_size / _MOST_GROWTH)
            and all(are_alike(one, other) for one in prefiller.builds for other in decoder.builds)
            and not family.resumes.needs_prompt_text(request.body)
            and not prompt.has_media
        )

    def usable_ids(self, assignment: Assignment, reply: Event) -> msgspec.Raw | None:
        """Return the ids in the prefiller's reply, if the decoder can take them."""
        request, tokens, ids = assignment.request, assignment.usage.tokens, reply.prompt_ids
        if not ids or reply.prompt_id_count != tokens:
            return None
        if stringzilla.Str(ids).find_first_not_of(_IN_A_LIST_OF_IDS, 1) != len(ids) - 1:
            return None
        try:
            _, limit = request.route.stated_limit(request.body) or ("", 1)
        except ValueError:
            return None
        # An engine that refuses a reply which cannot fit does so as it tokenizes.
        fits = tokens + limit <= assignment.reservation.rank.endpoint.max_model_len
        is_small_enough = assignment.exchange.body.size + len(ids) <= self.max_body_size
        return msgspec.Raw(ids) if fits and is_small_enough else None
