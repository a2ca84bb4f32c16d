"""Which of SGLang's settings rule out moving a chat."""

import json

import pytest

from proxy_core.sglang.probes import read_traits


@pytest.mark.parametrize(
    ("settings", "can_be_moved"),
    [
        ({}, True),
        (
            {"reasoning_parser": "qwen3", "tool_call_parser": "qwen", "chat_template": "a.jinja"},
            True,
        ),
        ({"reasoning_parser": "gpt-oss"}, False),
        ({"reasoning_parser": "kimi"}, False),
        ({"reasoning_parser": "glm45", "tool_call_parser": "glm47"}, False),
        ({"enable_strict_thinking": True}, False),
        ({"chat_template": "vicuna_v1.1"}, False),
    ],
)
def test_the_settings_decide(settings, can_be_moved):
    traits = read_traits(json.dumps({"version": "1.0.1", **settings}).encode())
    assert ("CHAT_IDS" not in traits.lacks) == can_be_moved
