"""What the simulated SGLang cannot show of /generate."""

import json

import pytest

from proxy_core.api import NATIVE
from proxy_core.http.body import RequestBody
from proxy_core.http.events import as_event
from proxy_core.sglang.family import SGLANG
from proxy_core.sglang.native_handoff import with_prefillers_logprobs


def body_of(**fields):
    return RequestBody(json.dumps(fields).encode())


def test_a_client_names_no_peer():
    custom = {"supernode_peer": "peer", "mine": 1}
    body = SGLANG.requests.without_transfer_params(
        body_of(sampling_params={"custom_params": custom})
    )
    assert json.loads(body.data) == {"sampling_params": {"custom_params": {"mine": 1}}}


def test_only_a_missing_limit_is_the_default():
    assert NATIVE.stated_limit(body_of(sampling_params={})) == ("max_new_tokens", 128)
    assert NATIVE.stated_limit(body_of(sampling_params={"max_new_tokens": None})) is None


@pytest.mark.parametrize(("status", "is_refusal"), [(400, True), (503, True), (500, False)])
def test_a_refusal_in_a_stream_is_told_from_a_failure(status, is_refusal):
    finish = {"type": "abort", "status_code": status, "message": "why"}
    event = SGLANG.readers[NATIVE].event(as_event({"meta_info": {"finish_reason": finish}}))
    assert event.is_error == is_refusal
    assert SGLANG.refusals.status_of(event.payload) == status


def test_the_first_row_for_chosen_ids_is_the_prefillers():
    name = "output_token_ids_logprobs"
    reply = {"output_ids": [1, 2], "meta_info": {name: [None, ["second"]]}}
    with_prefillers_logprobs({"meta_info": {name: [["first"]]}}, reply)
    assert reply["meta_info"] == {name: [["first"], ["second"]]}
