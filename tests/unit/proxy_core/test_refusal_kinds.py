"""The kinds of vLLM's refusals. The messages are from its source, for 0.26, 0.32 and 0.36."""

import json

import pytest

from proxy_core.vllm.refusals import REFUSALS
from tests.support.replies import FIXTURES

TOO_LONG = "This model's maximum context length is 2048 tokens. However, you requested 5 output"


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        (TOO_LONG, "prompt_too_long"),
        ("Input length (99) exceeds model's maximum context length (64).", "prompt_too_long"),
        ("The engine prompt length 99 exceeds the max_model_len 64.", "prompt_too_long"),
        ("The decoder prompt (length 99) is longer than the maximum model", "prompt_too_long"),
        ("The decoder prompt (length 64) plus the number of requested output", "prompt_too_long"),
        ("max_completion_tokens=99 cannot be greater than max_model_len", "max_tokens_too_large"),
        ("At most 1 image(s) may be provided in one prompt.", "too_much_media"),
        ('"auto" tool choice requires --enable-auto-tool-choice and', "tools_not_enabled"),
        ("Token id 999999 is out of vocabulary", "unknown_token_id"),
        ("As of transformers v4.44, default chat template is no longer", "no_chat_template"),
        ("The model does not support Chat Completions API", "unsupported_route"),
        # A prompt that is quoted cannot choose the kind.
        (f"1 validation error:\n  {{'input': {TOO_LONG!r}}}", "invalid_field"),
        (f"cannot take {TOO_LONG}", ""),
        ({"not": "text"}, ""),
    ],
)
def test_a_message(message, kind):
    assert REFUSALS.kind_of(400, json.dumps({"error": {"message": message}}).encode()) == kind


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("completions_400_too_long", "prompt_too_long"),
        ("completions_400_max_tokens_too_large", "max_tokens_too_large"),
        ("chat_400_stream_options_without_stream", "invalid_field"),
        ("completions_404_unknown_model", "unknown_model"),
        ("messages_404_unknown_model", "unknown_model"),
    ],
)
def test_a_recorded_reply(name, kind):
    reply = (FIXTURES / f"{name}.response.http").read_bytes()
    assert REFUSALS.kind_of(int(reply.split()[1]), reply.splitlines()[-1]) == kind
