import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy_core.http.body import RequestBody

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(
    st.dictionaries(st.text() | st.sampled_from(["put", "drop"]), JSON, max_size=4), st.booleans()
)
def test_an_edit_changes_only_the_named_fields(fields, ascii_only):
    body = RequestBody.parse(json.dumps(fields, ensure_ascii=ascii_only, indent=1).encode())
    expected = {name: value for name, value in fields.items() if name != "drop"} | {"put": 1}
    assert json.loads(b"".join(body.edited({"put": 1}, drop=["drop"]))) == expected


def test_values_keep_their_spelling():
    body = RequestBody.parse(rb'{"a": 1.10, "b": 1e999, "c": "\u00e9", "d": [1 , 2]}')
    assert (
        b"".join(body.edited({"e": 1})) == rb'{"a":1.10,"b":1e999,"c":"\u00e9","d":[1 , 2],"e":1}'
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_engines_get_plain_utf8(encoding):
    assert RequestBody.parse('{"a": "é"}'.encode(encoding)).data == '{"a": "é"}'.encode()


def test_large_values_keep_their_places():
    fields = {"a": "x" * 20_000, "b": 1, "c": ["y" * 20_000]}
    parts = RequestBody.parse(json.dumps(fields).encode()).edited({"b": 2})
    assert list(json.loads(b"".join(parts)).items()) == list((fields | {"b": 2}).items())
    assert sum(len(part) for part in parts if not isinstance(part, memoryview)) < 50
