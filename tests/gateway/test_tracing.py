"""Spans, as a collector gets them."""

import logging
import os
import subprocess
import sys
from contextlib import closing

import pytest
from aiohttp import web
from support.full_fleets import NO_WAIT, fill, keep_residents, turn
from support.http import call, eventually, send
from support.processes import running, wait_until_up
from support.replicas import KEY, hosted_routers, sessions_of
from support.scripted import ScriptedWorker
from support.teams import teams_file
from support.threads import PATHS, AgentThread, is_whole

from warmturn.common.errors import UsageError
from warmturn.common.network import free_port

otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2", reason="needs `tracing`")

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
CLIENT_SPAN_ID = "b7ad6b7169203331"
PARENT = {"traceparent": f"00-{TRACE_ID}-{CLIENT_SPAN_ID}-01"}
ERROR = 2


class SpanCollector:
    def __init__(self, host):
        self.bodies = []
        self.url = host.mock({"/v1/traces": self._take}).url

    async def _take(self, request):
        self.bodies.append(await request.read())
        return web.Response(content_type="application/x-protobuf")

    def batches(self):
        return [each for body in self.bodies for each in otlp.ExportTraceServiceRequest.FromString(body).resource_spans]

    def spans(self):
        """Of the test's trace, in the order in which they began."""
        spans = [span for batch in self.batches() for scope in batch.scope_spans for span in scope.spans]
        return sorted((span for span in spans if span.trace_id.hex() == TRACE_ID), key=lambda s: s.start_time_unix_nano)

    def until(self, count):
        eventually(lambda: len(self.spans()) >= count)
        return self.spans()


def attributes_of(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


@pytest.fixture
def collector(host, monkeypatch):
    started = SpanCollector(host)
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", started.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    return started


def test_one_trace_runs_from_the_client_through_two_routers_to_the_worker(host, collector, tmp_path):
    worker = ScriptedWorker(host)
    first, second = hosted_routers(host, 2, [worker], teams=teams_file(tmp_path, "a"), worker_api_key="worker-key")
    session = next(sessions_of(second.url, first.url))
    reply = AgentThread("private", headers=KEY | PARENT | {"x-session-id": session, "x-odd": "\xff"}).ask(first.url)
    assert is_whole(reply)

    entry, owner, attempt = collector.until(3)
    assert [span.name for span in (entry, owner, attempt)] == [*2 * ["POST /v1/chat/completions"], "attempt"]
    parents = [span.parent_span_id for span in (entry, owner, attempt)]
    assert parents == [bytes.fromhex(CLIENT_SPAN_ID), entry.span_id, owner.span_id]
    assert worker.turns[0].headers["traceparent"] == f"00-{TRACE_ID}-{owner.span_id.hex()}-01"
    assert {attributes_of(span)["warmturn.request_id"] for span in (entry, owner)} == {reply.headers["x-request-id"]}
    expected = {"warmturn.team": "a", "warmturn.worker": "direct-0", "warmturn.outcome": "ok"}
    expected["gen_ai.usage.input_tokens"] = worker.turns[0].prompt_tokens
    assert expected.items() <= attributes_of(attempt).items()
    assert {attributes_of(batch.resource)["service.name"] for batch in collector.batches()} == {"warmturn-router"}
    for secret in ("private", session, "key-a", "admin", "worker-key"):
        assert secret.encode() not in b"".join(collector.bodies)


def test_failures_are_marked_and_their_text_is_left_out(host, collector):
    router = host.router(direct=[ScriptedWorker(host, fault=500), ScriptedWorker(host, fault=500)])
    assert AgentThread("s", headers=PARENT).ask(router.url).status == 500
    assert [(span.name, span.status.code) for span in collector.until(3)[1:]] == 2 * [("attempt", ERROR)]
    assert call(router.url + PATHS["chat"], b'{"private', PARENT).status == 400
    failed, *_, refused = collector.until(4)
    told = [(attributes_of(span)["http.response.status_code"], span.status.code) for span in (failed, refused)]
    assert told == [(500, ERROR), (400, 0)]
    assert not any(span.events or span.status.message for span in collector.spans())


def test_a_wait_at_the_gate_is_a_span(host, collector, monkeypatch):
    keep_residents(monkeypatch)
    router = host.router(direct=[host.timed_worker(max_cache_tokens=2048)])
    fill(router.url, lambda name: turn(name, 512))
    assert call(f"{router.url}/v1/completions", turn("refused", 512), NO_WAIT | PARENT).status == 503
    with closing(send(f"{router.url}/v1/completions", turn("held", 512), PARENT)):
        eventually(lambda: router.gating.held_count)
    waits = [span for span in collector.until(4) if span.name == "gate"]
    assert [attributes_of(span)["warmturn.outcome"] for span in waits] == ["gate-refused", "gate-abandoned"]


def test_a_router_that_stops_sends_its_last_spans_under_the_name_that_it_was_given(host, collector):
    port = free_port()
    environment = os.environ | {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_SERVICE_NAME": "mine"}
    with running("route", "--port", port, "--direct-url", ScriptedWorker(host).url, env=environment) as process:
        AgentThread("s", headers=PARENT).ask(wait_until_up(process, port))
    assert len(collector.spans()) == 2
    assert attributes_of(collector.batches()[0].resource)["service.name"] == "mine"


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "true", ""),
        ("OTEL_TRACES_EXPORTER", "none", ""),
        ("OTEL_TRACES_SAMPLER", "always_off", ""),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "to http/protobuf"),
        (None, None, "`tracing` extra"),
    ],
)
def test_with_no_spans_the_router_still_serves(host, collector, monkeypatch, caplog, name, value, warning):
    if name:
        monkeypatch.setenv(name, value)
    else:
        monkeypatch.setitem(sys.modules, "warmturn.gateway.tracing", None)
    with caplog.at_level(logging.WARNING):
        router = host.router(direct=[ScriptedWorker(host)])
    assert is_whole(AgentThread("s", headers=PARENT).ask(router.url))
    router.stop()
    assert not collector.bodies
    assert warning in caplog.text


@pytest.mark.parametrize("name", ["OTEL_BSP_MAX_QUEUE_SIZE", "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"])
def test_a_bad_variable_gets_one_line(host, collector, monkeypatch, name):
    monkeypatch.setenv(name, "-1")
    with pytest.raises(UsageError, match="an OTEL_ variable cannot be used"):
        host.router(direct=[ScriptedWorker(host)])


def test_a_router_does_not_load_the_library_unasked():
    code = "import sys, warmturn.gateway.server; sys.exit('opentelemetry' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
