"""Spans say what the log line says."""

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster
from tests.support.replies import question
from tests.support.rig import CHAT, bearer

SECRET = "my private words"


def attributes(span):
    values = {pair.key: pair.value for pair in span.attributes}
    return {name: getattr(value, value.WhichOneof("value")) for name, value in values.items()}


def legs(spans):
    """Each leg's name, with its type of error if it is marked as failed."""
    return [
        (span.name, attributes(span)["error.type"])
        if span.status.code == Status.STATUS_CODE_ERROR
        else span.name
        for span in spans[:-1]
        if span.name != "queue"
    ]


@pytest.fixture
async def traced(rig):
    """Sends one request, and returns its spans. The request's own is the last."""
    collector = await rig.mock(lambda request: request.reply(b""))
    flags = "--otlp-endpoint", f"http://{collector.address}", "--api-key", "private-1 label=old"

    async def traced(body, path=CHAT, fault=None, **config):
        cluster = await start_cluster(rig, "nixl", *flags, **config)
        if fault:
            cluster.decoders[0].routes.faults.add(fault)
        answer = await cluster.pd.post(body, path, bearer("private-1"))
        await cluster.pd.stop()
        [exported] = collector.requests
        assert b"private" not in exported.body
        spans = ExportTraceServiceRequest.FromString(exported.body).resource_spans[0].scope_spans
        *_, root = spans = spans[0].spans
        assert attributes(root)["lockstep.request_id"] == answer.headers["x-request-id"]
        return spans

    return traced


async def test_a_resumed_stream(traced):
    spans = await traced(question(CHAT, SECRET, 8, True), fault=Fault("cut", after_tokens=2))
    assert legs(spans) == ["prefill", ("decode", "died"), "prefill", "decode"]
    said = attributes(root := spans[-1])
    expected = {
        gen_ai.GEN_AI_OPERATION_NAME: gen_ai.GenAiOperationNameValues.CHAT.value,
        gen_ai.GEN_AI_REQUEST_MODEL: "simulated",
        gen_ai.GEN_AI_USAGE_OUTPUT_TOKENS: 8,
        gen_ai.GEN_AI_USAGE_CACHE_READ_INPUT_TOKENS: 0,
        "lockstep.tenant": "default",
        "lockstep.key": "old",
        "lockstep.deployment": "default",
    }
    assert {name: said[name] for name in expected} == expected
    assert said[gen_ai.GEN_AI_USAGE_INPUT_TOKENS] > 3
    assert {name for name in said if name.startswith("gen_ai.")} <= set(
        filter(lambda value: isinstance(value, str), vars(gen_ai).values())
    )
    assert [event.name for event in root.events] == ["lockstep.resumed"]
    assert root.status.code == Status.STATUS_CODE_UNSET


async def test_a_stream_that_is_not_resumed(traced):
    body = question(CHAT, SECRET, 8, True) | {"presence_penalty": 1}
    *_, root = await traced(body, fault=Fault("cut", after_tokens=2))
    assert (root.status.code, attributes(root)["error.type"]) == (Status.STATUS_CODE_ERROR, "died")
    [event] = root.events
    assert event.name == "lockstep.not_resumed"
    assert attributes(event)["lockstep.why"] == "it sets `presence_penalty`"


async def test_a_decoder_that_dies_before_a_reply_that_is_not_streamed(traced):
    spans = await traced(question(CHAT, SECRET, 8, False), fault=Fault("cut", after_tokens=2))
    assert legs(spans)[-3:] == [("decode", "died"), "prefill", "decode"]


async def test_an_embedding_that_is_too_long(traced):
    spans = await traced(
        {"input": f"{SECRET} " * 40}, "/v1/embeddings", pooling=True, max_model_len=64
    )
    assert legs(spans) == [("call", "prompt_too_long")]
    said = attributes(spans[-1])
    assert (said[gen_ai.GEN_AI_OPERATION_NAME], said["error.type"]) == (
        "embeddings",
        "prompt_too_long",
    )
