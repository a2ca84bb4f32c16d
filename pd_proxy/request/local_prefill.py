"""When a decoder computes a prompt itself, because a hand-off would be wrong or would cost more."""

from pd_proxy.fleet.deployment import Deployment
from pd_proxy.request.decode import Decode
from pd_proxy.request.placement import Placement
from pd_proxy.request.retries import Retries
from proxy_core.api.prompt import Prompt
from proxy_core.api.route import Sequences
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import ProxyError
from proxy_core.http.field_values import is_true
from proxy_core.vllm.requests import wants_prompt_logprobs
from registry import clock

_SEVERAL, _LOGPROBS = "several_sequences", "prompt_logprobs"
_TOOLS, _TRUNCATION = "builtin_tools", "truncation"


def why_no_hand_off_fits(deployment: Deployment, prompt: Prompt, sequences: Sequences) -> str:
    """Return what in the request speaks against a hand-off, or "" if nothing does."""
    # One set of KV parameters would be used for every sequence, and answer the wrong prompt.
    is_shareable = deployment.connector.finds_kv_by_content and not sequences.unsplittable_field
    if not (sequences.is_one or is_shareable):
        return _SEVERAL
    # An engine that runs a tool itself reuses the request's KV parameters for every turn.
    if prompt.route.has_builtin_tools(prompt.body):
        return _TOOLS
    # The prefill's one token would leave room for more of the prompt than the decode does.
    if prompt.is_cut_to_fit:
        return _TRUNCATION
    return _LOGPROBS if wants_prompt_logprobs(prompt.body) else ""


def why_the_request_needs_it(deployment: Deployment, prompt: Prompt, sequences: Sequences) -> str:
    """Like `why_no_hand_off_fits`, but raise a 400 if the decoders cannot prefill either."""
    cause = why_no_hand_off_fits(deployment, prompt, sequences)
    if deployment.decoders_can_prefill or cause in ("", _SEVERAL):
        return cause
    ours = "this cluster's KV connector"
    if cause == _TOOLS:
        raise ProxyError(400, f"{ours} cannot serve a tool that the engine runs itself", "tools")
    # Where prefillers hand nothing over, the legs cannot differ.
    if cause == _TRUNCATION and not deployment.connector.decoder_can_prefill:
        cure = "give `truncate_prompt_tokens` as a number of tokens"
        raise ProxyError(400, f"{ours} cannot cut a prompt to fit; {cure}")
    return ""


def why_the_engines_need_it(
    deployment: Deployment, decode: Decode, retries: Retries, placement: Placement, is_blind: bool
) -> str:
    """`is_blind` is what `hides_prompt_length` has said."""
    if retries.local_prefill_cause or retries.pinned:
        return retries.local_prefill_cause
    state, need = deployment.state, retries.need
    if not (deployment.needs_prefillers or state.matching.has_prefiller(need, decode.build)):
        return "no_prefiller"
    # Not every connector refuses the KV of another build.
    if deployment.connector.decoder_can_prefill and state.matching.is_odd_one_out(
        need, decode.build
    ):
        return "unreadable_kv"
    if is_blind and state.kv_flow.other_prompt(decode.rank.endpoint, clock.now()):
        return "other_prompt"
    return "" if need.began_on else placement.why_prefill_locally(decode.rank, need)


async def is_unsalted(deployment: Deployment, prompt: Prompt, decoder: Endpoint) -> bool:
    """Say whether KV that the decoder read too late would stay within reach of all requests."""
    if not (deployment.connector.can_read_expired_kv and prompt.route.may_lack_salt):
        return False
    return not await deployment.state.abilities.keeps_salt(decoder, prompt.route)


def hides_prompt_length(deployment: Deployment, prompt: Prompt, has_token_ids: bool) -> bool:
    """Say whether the client would have output before we could see that the prompts differ."""
    connector = deployment.connector
    if has_token_ids or prompt.route.opens_with_usage or connector.has_store:
        return False
    return connector.decoder_can_prefill and is_true(prompt.body, "stream")
