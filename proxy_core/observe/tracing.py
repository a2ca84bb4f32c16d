"""Exports traces. The OpenTelemetry packages are optional, and are imported only when needed."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from proxy_core.errors import StartupError
from proxy_core.http.messages import Headers
from proxy_core.observe.timeline import Timeline
from registry import clock

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_CONTEXT_HEADERS = (b"traceparent", b"tracestate")
_EXPORT_SECONDS = 2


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

    def end(self, span: "Span", request_id: str, status: int, timeline: Timeline) -> None:
        parent, offset = self._api.set_span_in_context(span), time.time() - clock.now()
        for name, start, end, member in timeline.phases:
            attributes = {"lockstep.member": member} if member else None
            began, ended = (round(1e9 * (moment + offset)) for moment in (start, end))
            self._tracer.start_span(name, parent, attributes=attributes, start_time=began).end(
                ended
            )
        span.set_attributes(
            {"lockstep.request_id": request_id, "http.response.status_code": status}
        )
        if status >= 500:
            span.set_status(self._api.StatusCode.ERROR)
        span.end()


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
