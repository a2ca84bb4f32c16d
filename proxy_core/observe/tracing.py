"""Exports traces. The OpenTelemetry packages are optional, and are imported only when needed."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from proxy_core.api import (
    CHAT,
    COMPLETIONS,
    EMBED_V2,
    EMBEDDINGS,
    GENERATE,
    MESSAGES,
    NATIVE,
    RESPONSES,
)
from proxy_core.api.route import Route
from proxy_core.errors import StartupError
from proxy_core.http.messages import Headers
from proxy_core.observe.logs import Fields
from proxy_core.observe.timeline import PAUSED, QUEUE, Timeline
from registry import clock

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_CONTEXT_HEADERS = (b"traceparent", b"tracestate")
_EXPORT_SECONDS = 2
# OpenTelemetry's names for the fields of a request's log line. The others begin with `lockstep.`.
_STANDARD_NAMES = {
    "route": "http.route",
    "status": "http.response.status_code",
    "error": "error.type",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}
_OPERATIONS: dict[Route, str] = {
    **dict.fromkeys((CHAT, MESSAGES, RESPONSES), "chat"),
    **dict.fromkeys((COMPLETIONS, GENERATE, NATIVE), "text_completion"),
    **dict.fromkeys((EMBEDDINGS, EMBED_V2), "embeddings"),
}
_ALSO_ON_CHILDREN = ("lockstep.request_id", "lockstep.tenant", "gen_ai.request.model")


class Tracing:
    """Exports a span for each request, with a child for each of its phases."""

    def __init__(self, program: str, endpoint: str) -> None:
        try:
            from opentelemetry import trace
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
        except ImportError:
            raise StartupError("--otlp-endpoint needs an extra: pip install '.[otel]'") from None
        self._api = trace
        self._propagator = TraceContextTextMapPropagator()
        resource = Resource.create({"service.name": f"lockstep-{program}"})
        self.provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
        self.provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self.provider.get_tracer("lockstep")

    def begin(self, path: str, headers: Headers) -> tuple["Span", Headers]:
        """Start a child of the client's span. Return it, and the headers to send to the engines."""
        given = {n.decode(): v.decode("latin-1") for n, v in headers if n in _CONTEXT_HEADERS}
        parent = self._propagator.extract(given)
        span = self._tracer.start_span(f"POST {path}", parent, self._api.SpanKind.SERVER)
        ours: dict[str, str] = {}
        self._propagator.inject(ours, self._api.set_span_in_context(span))
        kept = [pair for pair in headers if pair[0] not in _CONTEXT_HEADERS]
        return span, kept + [(name.encode(), value.encode()) for name, value in ours.items()]

    def end(self, span: "Span", route: Route, fields: Fields, timeline: Timeline) -> None:
        """`fields` are those of the request's log line."""
        if span.is_recording():
            self._describe(span, _attributes(route, fields, timeline), timeline)
        span.end()

    def _describe(self, span: "Span", attributes: dict[str, Any], timeline: Timeline) -> None:
        api, now = self._api, clock.now()
        parent, offset = api.set_span_in_context(span), time.time() - now

        def nanoseconds(moment: float) -> int:
            # A leg can outlast its request, so that its KV is freed.
            return round(1e9 * (min(moment, now) + offset))

        shared = {name: attributes[name] for name in _ALSO_ON_CHILDREN if name in attributes}
        for one in timeline.stretches:
            kind = api.SpanKind.INTERNAL if one.name in (PAUSED, QUEUE) else api.SpanKind.CLIENT
            start = nanoseconds(one.start)
            child = self._tracer.start_span(one.name, parent, kind, shared, start_time=start)
            if one.member:
                child.set_attribute("lockstep.member", one.member)
            if one.problem:
                child.set_attribute("error.type", one.problem.kind)
                child.set_status(api.StatusCode.ERROR, one.problem.message)
            child.end(nanoseconds(one.end))
        for (decision, why), (at, times) in timeline.decisions.items():
            details: dict[str, str | int] = {"lockstep.why": why, "lockstep.times": times}
            span.add_event(f"lockstep.{decision}", details, nanoseconds(at))
        span.set_attributes(attributes)
        # For a server's span, OpenTelemetry counts no 4xx as an error.
        if attributes["http.response.status_code"] >= 500:
            span.set_status(api.StatusCode.ERROR, attributes.get("lockstep.reason"))


def _attributes(route: Route, fields: Fields, timeline: Timeline) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        _STANDARD_NAMES.get(name, f"lockstep.{name}"): value
        for name, value in fields.items()
        if value is not None and name != "decisions"
    }
    attributes["gen_ai.request.stream"] = timeline.wants_stream
    if operation := _OPERATIONS.get(route):
        attributes["gen_ai.operation.name"] = operation
    if timeline.is_streamed and timeline.first_output_at:
        seconds = timeline.first_output_at - timeline.started
        attributes["gen_ai.response.time_to_first_chunk"] = seconds
    return attributes


@contextlib.asynccontextmanager
async def tracing_to(program: str, endpoint: str | None) -> AsyncIterator[Tracing | None]:
    if not endpoint:
        yield None
        return
    tracing = Tracing(program, endpoint)
    try:
        yield tracing
    finally:
        await asyncio.to_thread(tracing.provider.shutdown)
