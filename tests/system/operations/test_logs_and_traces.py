import json
import logging
import re

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from engine_sim.faults import Fault
from proxy_core.observe.logs import JsonFormatter, log_request, start_logging
from tests.support.cluster import start_cluster
from tests.support.mock_engine import decoded, prefilled

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


@pytest.mark.parametrize("way", ["http", "link"])
async def test_one_id_runs_through_both_proxies_and_a_retry(rig, caplog, way):
    caplog.set_level(logging.INFO)
    cluster = await start_cluster(rig, "nixl", way=way)
    cluster.decoders[0].routes.faults.add(Fault("refuse"))
    answer = await cluster.pd.post({"prompt": "a", "stream": True})
    lines = [json.loads(JsonFormatter("proxy").format(record)) for record in caplog.records]
    about_it = [line for line in lines if "request_id" in line]
    assert {line["request_id"] for line in about_it} == {answer.headers["x-request-id"]}
    assert [line.get("status") for line in about_it] == [500, None, 200, 200]


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_requests_line_is_written_like_any_other(monkeypatch, capsys, log_format):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr("proxy_core.observe.logs.set_log_level", lambda level: None)
    start_logging("proxy", "info", log_format)
    log, message, fields = logging.getLogger(__name__), "100% a\nb", {"via": ["é"]}
    for level in ("WARNING", "INFO"):
        log.setLevel(level)
        log_request(log, message, fields.copy)
        log.info("%s", message, extra={"fields": fields})
    quick, usual = re.sub(r"\d", "0", capsys.readouterr().err).splitlines()
    assert quick == usual


@pytest.mark.parametrize("text", ["plain", "a\nb", "é\u2028", "\ud800"])
def test_a_json_line_is_ascii_whatever_it_is_given(text):
    line = JsonFormatter("proxy").line(1.25, "info", text, {"via": ["a", "b"]})
    head = {"time": "1970-01-01T00:00:01.250+00:00", "level": "info", "program": "proxy"}
    assert line == json.dumps(head | {"message": text, "via": ["a", "b"]})


async def test_no_prompt_is_logged_even_if_an_engine_quotes_it(rig, caplog):
    caplog.set_level(logging.DEBUG)

    def quoting(request):
        request.reply({"error": {"message": f"cannot take {request.json['prompt']}"}}, 500)

    engines = [await rig.mock(answer) for answer in (prefilled, quoting, quoting)]
    pd = await rig.pd(
        "--prefill", engines[0].address, *(f"--decode={e.address}" for e in engines[1:])
    )
    await pd.until_members({engine.address: "up" for engine in engines})
    for _ in range(4):
        assert b"my secret" in (await pd.post({"prompt": "my secret"})).body
    assert "answered 500" in caplog.text
    assert "my secret" not in caplog.text + json.dumps(await pd.status())


async def mock_cluster(rig, *flags):
    prefiller, rank = await rig.mock(prefilled), await rig.mock(decoded)
    pd = await rig.pd("--prefill", prefiller.address, *flags)
    dp = await rig.dp("--rank", rank.address, *flags, pd=pd)
    await pd.until_serving()
    await pd.post(headers=TRACEPARENT)
    return (pd, dp), [engine.requests[0].headers["traceparent"] for engine in (prefiller, rank)]


async def test_traceparent_reaches_both_engines(rig):
    _, seen = await mock_cluster(rig)
    assert seen == [TRACEPARENT["traceparent"]] * 2


async def test_spans_join_the_clients_trace_and_the_engines_join_ours(rig):
    collector = await rig.mock(lambda request: request.reply(b""))
    proxies, seen = await mock_cluster(rig, "--otlp-endpoint", f"http://{collector.address}")
    for proxy in proxies:
        await proxy.stop()
    assert {request.target for request in collector.requests} == {"/v1/traces"}
    front_door, node = (
        ExportTraceServiceRequest.FromString(request.body).resource_spans[0].scope_spans[0].spans
        for request in collector.requests
    )
    assert [span.name for span in front_door] == [
        "queue",
        "queue",
        "prefill",
        "decode",
        "POST /v1/completions",
    ]
    assert {span.trace_id.hex() for span in (*front_door, *node)} == {TRACE}
    root, node_root = front_door[-1], node[-1]
    assert root.parent_span_id.hex() == PARENT
    assert {span.parent_span_id for span in (*front_door[:-1], node_root)} == {root.span_id}
    assert [header.split("-")[2] for header in seen] == [
        root.span_id.hex(),
        node_root.span_id.hex(),
    ]
