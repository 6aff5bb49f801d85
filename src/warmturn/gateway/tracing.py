"""OpenTelemetry spans, set up by the standard variables. Only this module needs the `tracing` extra.

A turn has one span, and under it one for its wait at the gate and one for each attempt. They are made from the log's
lines, and so hold no prompt, session name or key.
"""

import time

from aiohttp import web
from aiohttp.typedefs import Handler
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from warmturn import __version__, httpd
from warmturn.common.errors import UsageError
from warmturn.gateway.request_ids import current_request_id
from warmturn.gateway.turn_log import LogLine
from warmturn.routing.model import Outcome
from warmturn.wire import headers


class Tracing:
    def __init__(self) -> None:
        try:
            self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        except (ValueError, RuntimeError) as error:
            raise UsageError(f"an OTEL_ variable cannot be used: {error}") from error
        self._tracer = self._provider.get_tracer("warmturn", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def close(self) -> None:
        """Sends what is left, which blocks."""
        self._provider.shutdown()

    def traced(self, handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            # An error's text may quote the request.
            with self._tracer.start_as_current_span(
                f"POST {request.path}",
                self._propagator.extract(request.headers),
                trace.SpanKind.SERVER,
                {"http.request.method": "POST", "http.route": request.path},
                record_exception=False,
                set_status_on_exception=False,
            ) as span:
                try:
                    response = await handler(self._with_own_parent(request))
                except Exception as error:
                    refusal = httpd.as_api_error(request, error)
                    _note_status(span, refusal.status)
                    raise refusal from error
                finally:
                    span.set_attribute("warmturn.request_id", current_request_id.get())
                _note_status(span, response.status)
                return response

        return handle

    def note_wait(self, waited_s: float, outcome: str) -> None:
        """For a wait at the gate that has just ended."""
        self._backdated_span("gate", waited_s, trace.SpanKind.INTERNAL, {"warmturn.outcome": outcome}).end()

    def note_attempt(self, line: LogLine) -> None:
        attributes = {
            "gen_ai.request.model": line.model,
            "gen_ai.usage.input_tokens": line.usage.prompt_tokens,
            "gen_ai.usage.output_tokens": line.usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": line.usage.cached_tokens,
        }
        workers = ("worker", "prefill_worker", "source_worker", "failed_worker")
        for name in ("team", "turn", "outcome", "route", "reason", *workers, "first_byte_s"):
            attributes[f"warmturn.{name}"] = getattr(line, name)
        known = {name: value for name, value in attributes.items() if value is not None}
        span = self._backdated_span("attempt", line.duration_s, trace.SpanKind.CLIENT, known)
        if line.outcome == Outcome.FAILED:
            span.set_status(trace.StatusCode.ERROR)
        span.end()

    def _backdated_span(
        self, name: str, took_s: float, kind: trace.SpanKind, attributes: dict[str, str | int]
    ) -> trace.Span:
        started_ns = time.time_ns() - round(1e9 * took_s)
        return self._tracer.start_span(name, kind=kind, attributes=attributes, start_time=started_ns)

    def _with_own_parent(self, request: web.Request) -> web.Request:
        """Workers and other routers get its `traceparent`, so that their spans come under this one."""
        request_headers = request.headers.copy()
        for name, value in request.headers.items():
            if not value.isprintable():
                # aiohttp cannot copy bytes that are no UTF-8.
                request_headers[name] = headers.header_safe(value)
        self._propagator.inject(request_headers)
        return request.clone(headers=request_headers)


def _resource() -> Resource:
    given = Resource.create({SERVICE_VERSION: __version__})
    is_named = not str(given.attributes[SERVICE_NAME]).startswith("unknown_service")
    return given if is_named else given.merge(Resource({SERVICE_NAME: "warmturn-router"}))


def _note_status(span: trace.Span, status: int) -> None:
    span.set_attribute("http.response.status_code", status)
    if status >= 500:
        span.set_status(trace.StatusCode.ERROR)
