"""What is made of a prompt without a tokenizer: its size, and the hashes of its prefixes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pd_proxy.scheduling.prefixes import RecentPrefixes, block_hashes, prompt_hashes
from proxy_core.api import CHAT, COMPLETIONS, MESSAGES
from proxy_core.api.prompt import Prompt
from proxy_core.http.body import RequestBody
from proxy_core.scheduling.token_rates import TokenRates


def prompt_of(path=COMPLETIONS, **fields):
    return Prompt(path, RequestBody.parse(json.dumps(fields).encode()))


def chat(*contents, path=CHAT, **fields):
    return prompt_of(path, messages=[{"role": "user", "content": c} for c in contents], **fields)


@given(st.integers(0, 100_000), st.integers(0, 3000))
def test_the_shared_prefix_is_never_overstated(shared, rest):
    common = bytes(range(256)) * 400
    seen = RecentPrefixes()
    seen.add(block_hashes(b"", common[:shared] + b"\xfea" * rest))
    found = seen.shared_bytes(block_hashes(b"", common[:shared] + b"\xffb" * rest))
    assert shared - max(64, shared / 16) <= found <= shared


def test_old_prefixes_make_way():
    seen = RecentPrefixes()
    prompts = [block_hashes(b"%d" % number, bytes(4000)) for number in range(1000)]
    for hashes in prompts:
        seen.add(hashes)
    assert len(seen) < 5000
    assert (seen.shared_bytes(prompts[0]), seen.shared_bytes(prompts[-20])) == (0, 3968)


def test_a_conversations_next_turn_extends_it():
    first = prompt_hashes(chat("a" * 1000))
    assert prompt_hashes(chat("a" * 1000, "b" * 1000, temperature=0))[: len(first)] == first != []


@pytest.mark.parametrize("other", [{"model": "other"}, {"cache_salt": "secret"}])
def test_another_model_or_salt_shares_nothing(other):
    assert not set(prompt_hashes(chat("a" * 1000))) & set(prompt_hashes(chat("a" * 1000, **other)))


def test_one_odd_prompt_is_soon_outweighed():
    rates, usual = TokenRates(), prompt_of(prompt="a" * 32_000)
    rates.learn(prompt_of(prompt="a" * 1_000_000), 1_000)
    for _ in range(5):
        rates.learn(usual, 8_000)
    assert 6_500 < rates.tokens(usual) <= 8_000


def test_token_ids_are_counted():
    assert TokenRates().tokens(prompt_of(prompt=list(range(777)))) == 777


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"image_url": {"url": "data:image/png;base64," + "Ab+/" * 10**6}}),
        (MESSAGES, {"source": {"type": "base64", "media_type": "image/png", "data": "A" * 10**6}}),
    ],
    ids=["openai", "anthropic"],
)
def test_an_image_is_not_taken_for_its_bytes(path, part):
    text = {"text": "what does base64 mean here? " * 1000}
    assert 8_900 < TokenRates().tokens(chat([part, text, part], path=path)) < 9_200


def test_base64_in_text_is_text():
    text = "![logo](data:image/png;base64," + "A" * 8000 + ") " + ("base64" * 160 + " ") * 1000
    for prompt in (chat(text), chat([{"image_url": {"url": "http://x"}}, {"text": text}])):
        assert TokenRates().tokens(prompt) > len(text) / 4


RULES = {"type": "text", "text": "rules " * 2000}


@pytest.mark.parametrize(
    "header",
    [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.358.79a;"},
        {"text": 'x-anthropic-billing-header: }"{', "cache_control": {"a": 1}, "type": "text"},
    ],
)
@pytest.mark.parametrize("rest", [[], [RULES]])
def test_claude_codes_billing_header_is_no_part_of_the_prompt(header, rest):
    with_it, without = (chat("hi " * 99, path=MESSAGES, system=s) for s in ([header, *rest], rest))
    assert (prompt_hashes(with_it), with_it.size) == (prompt_hashes(without), without.size)


@pytest.mark.parametrize(
    "system",
    [
        "x-anthropic-billing-header: vLLM keeps it in a plain string",
        [{"type": "text", "text": "about x-anthropic-billing-header"}, RULES],
        [{"type": "text", "text": 1}, RULES],
        [RULES],
        [{}],
        None,
    ],
)
def test_any_other_system_prompt_counts_in_full(system):
    assert prompt_of(MESSAGES, system=system).text(2**20) == json.dumps(system).encode()
