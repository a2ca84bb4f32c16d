"""What is made of a prompt without a tokenizer: its size, and the hashes of its prefixes."""

import json

import pytest

from pd_proxy.scheduling.hashing import hashed_demand
from proxy_core.api import CHAT, COMPLETIONS, MESSAGES, ROUTES
from proxy_core.api.prompt import Prompt
from proxy_core.http.body import RequestBody
from proxy_core.scheduling.token_rates import TokenRates


def prompt_of(path=COMPLETIONS, **fields):
    return Prompt(path, RequestBody.parse(json.dumps(fields).encode()))


def chat(*contents, path=CHAT, **fields):
    return prompt_of(path, messages=[{"role": "user", "content": c} for c in contents], **fields)


def prompt_hashes(prompt):
    return hashed_demand(prompt, 1).hashes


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


def stamped(number):
    return {"type": "text", "text": f'x-anthropic-billing-header: cch={"7" * number}; }}"{{'}


@pytest.mark.parametrize(
    "fields",
    [
        lambda stamp: {"system": [stamp, RULES]},
        lambda stamp: {"system": [RULES, stamp | {"cache_control": {"a": 1}}, RULES]},
        lambda stamp: {"messages": [{"role": "system", "content": stamp["text"]}, RULES]},
    ],
)
def test_claude_codes_billing_header_is_no_part_of_the_prompt(fields):
    first, second = (hashed_demand(prompt_of(MESSAGES, **fields(stamped(n))), 1) for n in (1, 9))
    assert first == second


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (MESSAGES, {"system": "x-anthropic-billing-header: vLLM keeps it in a plain string"}),
        (MESSAGES, {"system": [{"text": "about x-anthropic-billing-header"}, RULES]}),
        (CHAT, {"messages": [{"role": "system", "content": [stamped(1)]}]}),
        (CHAT, {"messages": [{"content": 'He wrote {"a": 1, "cache_control": {"b": 2}}.'}]}),
        (CHAT, {"messages": [{"cache_control": "not a mark"}]}),
    ],
)
def test_what_the_model_sees_counts_in_full(path, fields):
    text = prompt_of(path, **fields).text(2**20)[0]
    assert b"x-anthropic-billing-header" in text or b"cache_control" in text


MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


@pytest.mark.parametrize("style", [{}, {"separators": (",", ":")}, {"indent": 2}])
@pytest.mark.parametrize("mark", [lambda block: block | MARK, lambda block: MARK | block])
def test_a_cache_mark_may_move(style, mark):
    def text_of(turns):
        blocks = [{"type": "text", "text": str(turn) * 5000} for turn in range(turns)]
        blocks[-2:] = map(mark, blocks[-2:])
        body = json.dumps({"messages": [{"content": [block]} for block in blocks]}, **style)
        return Prompt(MESSAGES, RequestBody.parse(body.encode())).text(2**20)[0]

    assert text_of(4).startswith(text_of(3).rstrip(b"] \n"))


def test_a_text_is_the_same_as_a_string_as_a_block_and_with_a_mark():
    block = {"type": "text", "text": "hi"}
    forms = ("hi", [block], [block | MARK])
    assert len({chat(form, "a" * 99, path=MESSAGES).text(2**20) for form in forms}) == 1


def test_conversations_are_told_apart_beyond_two_mebibytes():
    first, second = (prompt_hashes(chat("a" * 3 * 2**20, end * 20_000)) for end in "xy")
    assert (first[-9], len(first)) == (second[-9], len(second))
    assert first[-1] != second[-1]


def test_the_size_counts_what_is_too_far_to_be_hashed():
    assert prompt_of(prompt="a" * 1000).text(100) == (b'"' + b"a" * 99, 1002)


TEXT = "word " * 800  # a thousand tokens
DATA_URL = "data:image/png;base64," + "Ab+/" * 150_000
PICTURE = {"type": "image_url", "image_url": {"url": DATA_URL}}
SHOWN = {"content": [PICTURE]}
LINK = {"type": "image_url", "image_url": {"url": "http://host/picture"}}
IDS = [100_000] * 1000


@pytest.mark.parametrize(
    ("path", "fields", "thousands"),
    [
        ("/v1/completions", {"prompt": TEXT, "suffix": TEXT, "messages": TEXT}, 2),
        ("/v1/completions", {"prompt_embeds": "A" * 11_000_000}, 1),
        ("/v1/completions", {"prompt": [TEXT * 9] * 2, "truncate_prompt_tokens": 1000}, 2),
        ("/v1/chat/completions", {"messages": [SHOWN], "documents": [{"text": TEXT}]}, 2),
        ("/v1/chat/completions", {"messages": [{"content": [TEXT, PICTURE]}]}, 2),
        ("/v1/chat/completions", {"messages": [{"content": [LINK] * 3}]}, 3),
        (
            "/v1/chat/completions",
            {"messages": [{"content": [{"type": "prompt_embeds", "data": "A" * 10**6}]}]},
            1,
        ),
        ("/v1/messages", {"messages": [{"content": [{"source": {"url": "http://h"}}]}]}, 1),
        ("/v1/responses", {"input": TEXT, "previous_input_messages": [TEXT]}, 2),
        ("/v1/embeddings", {"input": [TEXT, TEXT]}, 2),
        ("/v1/embeddings", {"input": [IDS, IDS]}, 2),
        ("/v1/embeddings", {"input": [[SHOWN], [SHOWN]]}, 2),
        ("/v1/embeddings", {"input": [TEXT * 9] * 3, "truncate_prompt_tokens": 1000}, 3),
        ("/classify", {"messages": [SHOWN]}, 1),
        ("/pooling", {"data": {"data": DATA_URL}}, 1),
        ("/v2/embed", {"texts": [TEXT, TEXT]}, 2),
        ("/v2/embed", {"texts": [TEXT * 9] * 2, "max_tokens": 1000}, 2),
        ("/v2/embed", {"images": [DATA_URL, DATA_URL]}, 2),
        ("/v2/embed", {"inputs": [SHOWN, SHOWN]}, 2),
        ("/rerank", {"query": "a", "documents": SHOWN}, 1),
        ("/v1/rerank", {"query": SHOWN, "documents": [TEXT, SHOWN, "a"]}, 5),
        ("/v2/rerank", {"query": "a", "documents": [TEXT * 9], "max_tokens_per_doc": 1000}, 1),
        ("/score", {"text_1": TEXT, "text_2": [TEXT, TEXT]}, 4),
        ("/score", {"queries": "a", "items": ["b", "c"], "instruction": TEXT}, 2),
        ("/v1/score", {"data_1": [TEXT, SHOWN], "data_2": [SHOWN, TEXT]}, 4),
        ("/generative_scoring", {"query": IDS, "items": [IDS, IDS]}, 4),
    ],
)
def test_each_route_is_estimated_by_its_own_fields(path, fields, thousands):
    tokens = TokenRates().tokens(prompt_of(ROUTES[path], **fields))
    assert tokens == pytest.approx(1000 * thousands, rel=0.03)
