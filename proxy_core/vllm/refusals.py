"""The words with which vLLM refuses a request."""

from proxy_core.family.refusals import RefusalReader

_KINDS = {
    "prompt_too_long": (
        r"This model's maximum context length is ",
        r"Input length \(\d+\) exceeds model's maximum context length",
        r"The \w+ prompt \(length \d+\) (?:is|plus) ",
        r"The engine prompt length \d+ exceeds ",
    ),
    "max_tokens_too_large": (r"max_\w*tokens=\d+ cannot be greater than ",),
    "invalid_field": (r"\d+ validation errors?\b",),
    "no_chat_template": (r"As of transformers v4\.44, default chat template",),
    "tools_not_enabled": (r'"auto" tool choice requires ', r"tool_choice=.{1,200} requires --"),
    "too_much_media": (r"At most \d+ \w+\(s\) may be provided",),
    "unknown_token_id": (r"Token id -?\d+ is out of vocabulary",),
    "unsupported_route": (r"The model does not support \w[\w ]* API",),
}
_NO_SUCH_RANK = r"data_parallel_rank \d+ is out of range \[0, (\d{1,5})\)"

REFUSALS = RefusalReader(_KINDS, _NO_SUCH_RANK)
