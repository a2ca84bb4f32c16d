"""How the versions of vLLM differ on the wire. The defaults are those of 0.32."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Version:
    reasoning_field: str = "reasoning"
    takes_chat_ids: bool = True  # whether it obeys `kv_transfer_params.prompt_token_ids`
    # The connectors with which it does so only under `--enable-prompt-token-ids`.
    chat_ids_need_a_flag_with: tuple[str, ...] = ()
    salts_messages: bool = True  # whether /v1/messages knows `cache_salt`
    limits_salt: bool = True  # whether it refuses a long salt, and some characters
    # Whether the prompt must leave room for the whole token limit. If not, the limit is lowered.
    reserves_output: bool = False
    counts_late_reads: bool = True  # whether NIXL counts notifications that come after expiry
    checks_lease: bool = False  # whether NIXL reports its lease, and refuses to read after it
    responses_have_min_tokens: bool = False
    hoists_tools: bool = False  # whether /v1/responses reads `additional_tools` items in `input`
    # Whether /v1/messages and /v1/responses know what coding agents send, as they do from 0.32.
    serves_agents: bool = True
    has_all_custom_tools: bool = False  # whether they may have a grammar, or be in a namespace
    has_agent_messages: bool = False  # whether /v1/responses takes `agent_message` items
    marks_incomplete: bool = False  # whether the limit shows in the last item and event's name
    responses_obey_rank: bool = False  # whether /v1/responses reads `X-data-parallel-rank`
    generate_obeys_priority_header: bool = False  # whether /inference/v1/generate does
    missing_routes: tuple[str, ...] = ()
    unknown_fields: tuple[str, ...] = ()  # fields of later versions, which its replies lack
    writes_unset_fields: bool = False  # whether the events of a completion hold `"usage":null`
    streams_kv_params: bool = False  # whether each token's event ends in `kv_transfer_params`
    has_weight_versions: bool = False  # whether choices end in `weight_versions`
    endings_of_calls: tuple[str, ...] = ("stop",)  # the finish reasons that become `tool_calls`
    reports_named_calls: bool = False  # whether they do so under a named `tool_choice`
    # Whether events match vLLM's even in the order of a chat's last fields, and in the nulls of a
    # running usage.
    is_exact: bool = True
    derenders_stop_token: bool = True
    derender_endings_of_calls: tuple[str, ...] = ("stop", "length", "abort")
    derender_pending_field: str = "prev_tokens"


_V26 = Version(
    takes_chat_ids=False,
    salts_messages=False,
    limits_salt=False,
    reserves_output=True,
    counts_late_reads=False,
    serves_agents=False,
    missing_routes=("/v1/chat/completions/derender", "/v1/messages/render", "/inference/"),
    unknown_fields=("completion_tokens_details",),
    endings_of_calls=("stop", "length"),
)
_V18 = replace(
    _V26,
    unknown_fields=(
        *("prompt_text", "completion_tokens_details", "created_cache_tokens", "multimodal_tokens"),
        *("ec_transfer_params", "metrics", "routed_experts", "system_fingerprint"),
    ),
    writes_unset_fields=True,
)
_V35 = Version(
    responses_obey_rank=True,
    checks_lease=True,
    hoists_tools=True,
    marks_incomplete=True,
    streams_kv_params=True,
    has_weight_versions=True,
    derenders_stop_token=False,
    derender_endings_of_calls=("stop",),
    derender_pending_field="prev_token_ids",
)

VERSIONS = {
    "": Version(is_exact=False, responses_obey_rank=True, reserves_output=True),
    "0.11": replace(
        _V18,
        reasoning_field="reasoning_content",
        missing_routes=(*_V18.missing_routes, "/v1/messages"),
        reports_named_calls=True,
    ),
    "0.18": _V18,
    "0.26": _V26,
    "0.32": Version(),
    "0.35": _V35,
    "0.36": replace(
        _V35,
        chat_ids_need_a_flag_with=("none", "offloading", "offloading-p2p", "lmcache"),
        responses_have_min_tokens=True,
        has_all_custom_tools=True,
        has_agent_messages=True,
        generate_obeys_priority_header=True,
    ),
}
