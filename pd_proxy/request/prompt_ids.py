"""Giving a decoder the prefiller's token ids, so that a long prompt is tokenized once. No I/O.

The client must get the same reply either way, so any doubt leaves the decoder to tokenize.
"""

import msgspec

from pd_proxy.config.settings import Settings
from proxy_core.api.prompt import Prompt
from proxy_core.endpoints.builds import are_alike
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.http.patch import Patch
from proxy_core.vllm.requests import RETURN_TOKEN_IDS, merged_fields
from proxy_core.vllm.resumes import needs_prompt_text

ASK_FOR_IDS = Patch({RETURN_TOKEN_IDS: True})

# Ids can take several times the bytes of their text.
_LARGEST_BODY, _MOST_GROWTH = 2**23, 8
_IN_A_LIST_OF_IDS = b"0123456789, "


def is_worth_asking(
    settings: Settings, prompt: Prompt, tokens: int, prefiller: Endpoint, decoder: Endpoint
) -> bool:
    """`tokens` is our estimate."""
    route, body = prompt.route, prompt.body
    if not (0 < settings.tokenize_once_from <= tokens and route.streams_token_ids):
        return False
    if prompt.is_token_ids or body.size > min(
        _LARGEST_BODY, settings.max_reply_size / _MOST_GROWTH
    ):
        return False
    if not all(are_alike(one, other) for one in prefiller.builds for other in decoder.builds):
        return False
    return not (needs_prompt_text(body) or prompt.has_media)


def with_ids(
    patch: Patch, ids: bytes, settings: Settings, prompt: Prompt, tokens: int, decoder: Endpoint
) -> Patch | None:
    """Add the ids to a decode leg's patch, if it can take them. `tokens` is exact."""
    is_whole = ids.translate(None, _IN_A_LIST_OF_IDS) == b"[]" and ids.count(b",") + 1 == tokens
    try:
        _, limit = prompt.route.stated_limit(prompt.body) or ("", 1)
    except ValueError:
        return None
    # An engine that refuses a reply which cannot fit does so as it tokenizes.
    fits = tokens + limit <= decoder.max_model_len
    if not (is_whole and fits) or prompt.body.size + len(ids) > settings.max_body_size:
        return None
    fields = prompt.route.prompt_fields(msgspec.Raw(ids))
    return patch | Patch(merged_fields(patch.fields, fields))
