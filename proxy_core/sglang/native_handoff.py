"""What a request to /generate can ask for that only its prefiller has."""

import msgspec

from proxy_core.api.native_results import OUTPUT_LOGPROBS
from proxy_core.errors import ProxyError
from proxy_core.family.requests import Json
from proxy_core.http.body import FALSE, NULL, RequestBody
from proxy_core.http.field_values import is_true

# Each engine has these only for the positions that it has computed itself.
_NOT_HANDED_OVER = (
    *("return_routed_experts", "return_indexer_topk", "return_hidden_states"),
    *("token_ids_logprob_rows", "multi_item_delimiter_indices", "token_indices_to_pool"),
)
_ONLY_OUTPUT, _NO_IDS = msgspec.Raw(b"-1"), msgspec.Raw(b"[]")
_OF_CHOSEN_IDS = "output_token_ids_logprobs"


def refuse_what_is_lost(body: RequestBody) -> None:
    for name in _NOT_HANDED_OVER:
        if body.raw(name) not in (NULL, FALSE):
            why = f"`{name}` needs an engine that both prefills and decodes"
            raise ProxyError(400, f"{why}, and this deployment is disaggregated", name)


def wants_prefillers_logprobs(body: RequestBody) -> bool:
    return is_true(body, "return_logprob") and (
        body.raw("logprob_start_len") not in (NULL, _ONLY_OUTPUT)
        or body.raw("token_ids_logprob") not in (NULL, _NO_IDS)
    )


def with_prefillers_logprobs(of_prefiller: Json, reply: Json) -> None:
    """The decoder lacks the prompt's, and those of `token_ids_logprob` for the first token."""
    theirs, ours = of_prefiller["meta_info"], reply["meta_info"]
    ours |= {name: value for name, value in theirs.items() if name.startswith("input_")}
    if not reply["output_ids"]:
        # A request for no tokens still gets the logprobs of the prefiller's one.
        ours |= {name: [] for name in OUTPUT_LOGPROBS if name in ours}
        ours["output_token_logprobs_length"] = 0
    elif ours.get(_OF_CHOSEN_IDS):
        ours[_OF_CHOSEN_IDS][0] = theirs[_OF_CHOSEN_IDS][0]
