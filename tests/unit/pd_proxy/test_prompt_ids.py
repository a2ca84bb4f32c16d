"""A prompt's ids stay JSON while a stream is resumed, and behave as the list would."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pd_proxy.resume.prompt_ids import PromptIds, are_same_ids

IDS = st.lists(st.integers(0, 200_000), max_size=20)
STYLES = st.sampled_from([{}, {"separators": (",", ":")}, {"indent": 1}])


@given(IDS, IDS, STYLES, STYLES)
def test_it_agrees_with_a_list(prompt, output, first_style, next_style):
    ids = PromptIds(memoryview(json.dumps(prompt, **first_style).encode()))
    assert (len(ids), ids.last(8)) == (len(prompt), prompt[-8:])
    whole = ids.followed_by(output)
    assert json.loads(bytes(whole)) == prompt + output
    ids.share_bytes_with(msgspec.Raw(b'{"ids":%b}' % bytes(whole)))
    assert (ids.followed_by(output), ids.last(8)) == (whole, prompt[-8:])
    assert are_same_ids(whole, json.dumps(prompt + output, **next_style).encode())
    assert not are_same_ids(whole, json.dumps([*prompt, *output, 1], **next_style).encode())


@pytest.mark.parametrize(
    "text",
    [
        *(b"", b"null", b"1", b'"[]"', b"[1,[2]", b"[[]]", b"[1,]", b"[1 2]", b"[1.5]", b"[1e3]"),
        *(b"[true]", b'["1"]', b'[1},"n":{"a":[2]', b"[1]2", b"[-]"),
    ],
)
def test_anything_but_a_list_of_whole_numbers_is_refused(text):
    with pytest.raises(ValueError):  # noqa: PT011
        PromptIds(text)
