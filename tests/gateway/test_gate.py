"""The gate through real sockets, in front of timed workers."""

import gc
import json
import logging
import os
import signal
import subprocess
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from support.full_fleets import NO_WAIT, add_worker, fill, keep_residents, stalled_uploads, turn, until_waiting
from support.gateways import assert_idle
from support.http import call, eventually, send
from support.processes import running, wait_until_up
from support.threads import metric

from warmturn.common.network import free_port

WORKER_TOKENS = 4096
RESIDENT_TOKENS = 512
# Another worker has room for one such newcomer, and not for two.
LARGE_TOKENS = 4000


class FullFleet:
    def __init__(self, host, threads, **options):
        self._host = host
        self._threads = threads
        self.router = host.router(direct=[self._worker()], admin_key="admin", **options)
        self.url = self.router.url
        self.residents = fill(self.url, lambda name: turn(name, RESIDENT_TOKENS))

    def ask(self, session, tokens=RESIDENT_TOKENS, headers=None):
        return call(f"{self.url}/v1/completions", turn(session, tokens), {"x-session-id": session} | (headers or {}))

    def hold(self, session, tokens=RESIDENT_TOKENS):
        """Returns once the newcomer is at the gate, with the future of its answer."""
        held = self.router.gating.held_count
        answer = self._threads.submit(self.ask, session, tokens)
        eventually(lambda: self.router.gating.held_count > held)
        return answer

    def grow(self):
        add_worker(self.url, self._worker())

    def _worker(self):
        return self._host.timed_worker(max_cache_tokens=WORKER_TOKENS)


@pytest.fixture(autouse=True)
def residents_stay(monkeypatch):
    keep_residents(monkeypatch)


@pytest.fixture
def full_fleet(host):
    with ThreadPoolExecutor(16) as threads, ExitStack() as routers:

        def start(**options):
            fleet = FullFleet(host, threads, **options)
            # Which answers whoever is still held.
            routers.callback(fleet.router.stop)
            return fleet

        yield start


@pytest.fixture
def short_hold(monkeypatch):
    monkeypatch.setattr("warmturn.routing.gate.HOLD_S", 0.3)


def waited_s(reply):
    return int(reply.headers["x-warmturn-waited-ms"]) / 1000


def last_line(logged, outcome):
    return eventually(lambda: [line for line in logged(1) if line["outcome"] == outcome])[-1]


def test_a_newcomer_waits_for_room_and_is_told_for_how_long(full_fleet, logged, tmp_path):
    fleet = full_fleet(record=tmp_path / "served.jsonl")
    started_s = time.monotonic()
    answer = fleet.hold("new")
    time.sleep(0.3)
    assert not answer.done()
    fleet.grow()
    reply = answer.result()
    assert reply.status == 200
    assert 0.3 <= waited_s(reply) <= time.monotonic() - started_s
    assert_idle(fleet.router)

    assert last_line(logged, "ok")["waited_s"] == pytest.approx(waited_s(reply), abs=0.001)
    assert metric(fleet.url, "warmturn_gate_wait_seconds_sum") == pytest.approx(waited_s(reply), abs=0.001)
    record = json.loads((tmp_path / "served.jsonl").read_text().splitlines()[-1])
    assert waited_s(reply) - 0.01 <= record["waited_s"] <= time.monotonic() - started_s


def test_with_no_gate_every_turn_goes_at_once(host):
    worker = host.timed_worker(max_cache_tokens=WORKER_TOKENS)
    port = free_port()
    with running("route", "--direct-url", worker.url, "--port", port, "--no-gate") as process:
        url = wait_until_up(process, port)
        replies = [call(f"{url}/v1/completions", turn(f"s{number}", LARGE_TOKENS), NO_WAIT) for number in range(8)]
        assert {(reply.status, waited_s(reply)) for reply in replies} == {(200, 0)}
        assert b"warmturn_gate" not in call(f"{url}/metrics").content


@pytest.mark.parametrize(
    ("path", "body", "shape"),
    [
        ("/v1/completions", {"prompt": "Hello"}, {"type": "server_error", "code": "fleet_full"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}, {"code": "fleet_full"}),
        ("/v1/responses", {"input": "Hello"}, {"code": "fleet_full"}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hello"}]}, {"type": "api_error"}),
        ("/generate", {"text": "Hello"}, {"code": "fleet_full"}),
    ],
)
def test_a_newcomer_is_refused_after_its_hold_and_keeps_its_place(full_fleet, short_hold, logged, path, body, shape):
    fleet = full_fleet()
    refusals = metric(fleet.url, "warmturn_gate_refusals_total")
    reply = call(fleet.url + path, body | {"stream": True})
    retry_after_s = int(reply.headers["Retry-After"])
    assert reply.status == 503
    assert shape.items() <= reply.json["error"].items()
    # Claude Code gives up on a longer one.
    assert 1 <= retry_after_s <= 60
    assert waited_s(reply) >= 0.3

    line = last_line(logged, "gate-refused")
    assert (line["path"], line["retry_after_s"], line["worker"]) == (path, retry_after_s, None)
    assert metric(fleet.url, "warmturn_gate_refusals_total") == refusals + 1
    assert metric(fleet.url, "warmturn_gate_waiting_sessions") == 1
    assert_idle(fleet.router)


def test_a_client_that_will_not_wait_is_refused_at_once_and_gets_no_place(full_fleet):
    fleet = full_fleet()
    reply = fleet.ask("new", headers=NO_WAIT)
    assert (reply.status, waited_s(reply)) == (503, 0)
    assert int(reply.headers["Retry-After"]) >= 1
    assert metric(fleet.url, "warmturn_gate_waiting_sessions") == 0


def test_newcomers_go_in_order_and_a_small_one_passes_nobody(full_fleet):
    fleet = full_fleet()
    large = fleet.hold("large", LARGE_TOKENS)
    small = fleet.hold("small", 32)
    time.sleep(0.3)
    assert not small.done()
    fleet.grow()
    assert large.result().status == 200
    fleet.grow()
    assert small.result().status == 200


def test_a_retry_goes_before_one_that_came_after_its_first_try(full_fleet):
    fleet = full_fleet(max_concurrent_requests=8)
    with stalled_uploads(fleet.router, 4):
        assert fleet.ask("first", LARGE_TOKENS).status == 503
    second = fleet.hold("second", LARGE_TOKENS)
    first = fleet.hold("first", LARGE_TOKENS)
    assert metric(fleet.url, "warmturn_gate_waiting_sessions") == 2
    fleet.grow()
    assert first.result().status == 200
    assert not second.done()
    fleet.grow()
    assert second.result().status == 200


@pytest.mark.parametrize(
    "headers_under",
    [
        lambda parent: {"x-session-id": parent},
        lambda parent: {"x-claude-code-session-id": parent, "x-claude-code-agent-id": "child"},
        lambda parent: {"session-id": parent, "thread-id": "child", "x-codex-parent-thread-id": parent},
        lambda parent: {"x-session-id": "child", "x-parent-session-id": parent},
    ],
    ids=["side call", "Claude Code's sub-agent", "Codex's", "OpenCode's"],
)
def test_an_admitted_sessions_work_goes_on_while_newcomers_wait(full_fleet, headers_under):
    fleet = full_fleet()
    newcomer = fleet.hold("new")
    resident = fleet.residents[0]
    url = f"{fleet.url}/v1/completions"
    assert call(url, turn("errand", 32), headers_under("stranger") | NO_WAIT).status == 503

    errand = call(url, turn("errand", 32), headers_under(resident))
    follow_up = fleet.ask(resident, RESIDENT_TOKENS + 16)
    assert [(reply.status, waited_s(reply)) for reply in (errand, follow_up)] == [(200, 0)] * 2
    assert not newcomer.done()


def test_a_sub_agent_may_be_the_parent_of_another(full_fleet):
    fleet = full_fleet()
    url = f"{fleet.url}/v1/completions"
    session = {"x-claude-code-session-id": fleet.residents[0]} | NO_WAIT
    nested = {"x-claude-code-agent-id": "grandchild", "x-claude-code-parent-agent-id": "child"}
    assert call(url, turn("child", 32), session | {"x-claude-code-agent-id": "child"}).status == 200
    assert call(url, turn("grandchild", 32), session | nested).status == 200


def test_a_parent_with_a_name_too_long_for_a_header_is_known_too(host):
    router = host.router(direct=[host.timed_worker(max_cache_tokens=WORKER_TOKENS)])
    url = f"{router.url}/v1/completions"
    parent = "p" * 300
    assert call(url, turn("parent", RESIDENT_TOKENS), {"x-session-id": parent}).status == 200
    fill(router.url, lambda name: turn(name, RESIDENT_TOKENS))
    child = {"x-session-id": "child", "x-parent-session-id": parent}
    assert call(url, turn("child", 32), child | NO_WAIT).status == 200


def test_a_client_that_hangs_up_leaves_the_gate_and_reaches_no_worker(full_fleet, logged):
    fleet = full_fleet()
    assert_idle(fleet.router)
    served = metric(fleet.url, "warmturn_requests_total")
    with closing(send(f"{fleet.url}/v1/completions", turn("gone", RESIDENT_TOKENS), {"x-session-id": "gone"})):
        until_waiting(fleet.url, 1)
    assert_idle(fleet.router)
    assert last_line(logged, "gate-abandoned")["waited_s"] > 0
    fleet.grow()
    assert fleet.ask("next").status == 200
    assert_idle(fleet.router)
    assert metric(fleet.url, "warmturn_requests_total") == served + 1


def test_held_turns_leave_half_of_the_requests_to_those_who_are_working(full_fleet):
    fleet = full_fleet(max_concurrent_requests=6, max_queued_requests=0)
    held = [fleet.hold(f"held-{number}") for number in range(3)]
    refused = [fleet.ask(f"refused-{number}") for number in range(6)]
    assert {(reply.status, waited_s(reply)) for reply in refused} == {(503, 0)}
    assert metric(fleet.url, "warmturn_gate_waiting_sessions") == 9
    with stalled_uploads(fleet.router, 2):
        assert fleet.ask(fleet.residents[0], RESIDENT_TOKENS + 16).status == 200
    assert not any(answer.done() for answer in held)


@pytest.mark.parametrize(("budget", "body_bytes"), [("USUAL", 100_000), ("LARGE", 3_000_000)])
def test_held_turns_leave_half_of_the_bytes_too(full_fleet, monkeypatch, budget, body_bytes):
    monkeypatch.setattr(f"warmturn.gateway.limits._{budget}_BUDGET_BYTES", 3 * body_bytes)
    fleet = full_fleet(max_queued_requests=0)
    url = f"{fleet.url}/v1/completions"

    def padded(session):
        return json.dumps(turn(session, RESIDENT_TOKENS + 16)).encode().ljust(body_bytes)

    with closing(send(url, padded("held"), {"x-session-id": "held"})):
        until_waiting(fleet.url, 1)
        refused = [call(url, padded(name), {"x-session-id": name}) for name in "abc"]
        assert {(reply.status, waited_s(reply)) for reply in refused} == {(503, 0)}
        resident = fleet.residents[0]
        assert call(url, padded(resident), {"x-session-id": resident}).status == 200
    assert_idle(fleet.router)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_a_router_that_stops_tells_those_that_it_holds_to_try_again(host, ending):
    worker = host.timed_worker(max_cache_tokens=WORKER_TOKENS)
    port = free_port()
    with (
        running("route", "--direct-url", worker.url, "--port", port, stderr=subprocess.PIPE) as process,
        ThreadPoolExecutor(1) as thread,
    ):
        url = wait_until_up(process, port)
        fill(url, lambda name: turn(name, RESIDENT_TOKENS))
        answer = thread.submit(call, f"{url}/v1/completions", turn("new", RESIDENT_TOKENS))
        until_waiting(url, 1)
        os.kill(process.pid, ending)
        reply = answer.result()
        log = process.communicate(timeout=30)[1].decode()
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    assert "shutting down" in reply.json["error"]["message"]
    assert waited_s(reply) < 30
    last = [json.loads(line) for line in log.splitlines() if line.startswith("{")][-1]
    assert (last["outcome"], last["retry_after_s"]) == ("gate-refused", 1)
    assert "Traceback" not in log


def test_the_metrics_say_what_binds_and_how_many_fleets_are_wanted(full_fleet):
    fleet = full_fleet()
    assert metric(fleet.url, "warmturn_gate_binds") == metric(fleet.url, "warmturn_gate_binds", bound="cache") == 1
    assert metric(fleet.url, "warmturn_gate_pressure", bound="cache") == pytest.approx(1, abs=0.25)
    assert metric(fleet.url, "warmturn_gate_demand") == pytest.approx(1, abs=0.25)
    answers = [fleet.hold(f"new-{number}") for number in range(len(fleet.residents))]
    assert metric(fleet.url, "warmturn_gate_waiting_sessions") == len(answers)
    assert metric(fleet.url, "warmturn_gate_paused_sessions") == 0
    assert metric(fleet.url, "warmturn_gate_demand") == pytest.approx(2, abs=0.5)

    for _ in range(3):
        fleet.grow()
    assert {answer.result().status for answer in answers} == {200}
    eventually(lambda: metric(fleet.url, "warmturn_gate_demand") == pytest.approx(0.5, abs=0.2))
    at_once = metric(fleet.url, "warmturn_gate_wait_seconds_bucket", le="0.0")
    assert metric(fleet.url, "warmturn_gate_wait_seconds_count") - at_once == len(answers)


def test_a_record_counts_a_wait_from_the_first_try(full_fleet, tmp_path):
    fleet = full_fleet(record=tmp_path / "served.jsonl")
    assert fleet.ask("new", headers=NO_WAIT).status == 503
    time.sleep(0.5)
    fleet.grow()
    assert fleet.ask("new").status == 200
    assert_idle(fleet.router)
    assert json.loads((tmp_path / "served.jsonl").read_text().splitlines()[-1])["waited_s"] >= 0.5


def test_refused_sessions_leave_nothing_behind(full_fleet):
    fleet = full_fleet()

    def refuse(numbers):
        for number in numbers:
            messages = [{"role": "user", "content": f"Message {index} of {number}"} for index in range(50)]
            named = {"x-session-id": f"new-{number}"} if number % 2 else {}
            assert call(f"{fleet.url}/v1/chat/completions", {"messages": messages}, named | NO_WAIT).status == 503
        assert_idle(fleet.router)
        gc.collect()
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/warmturn/*")])
        return sum(trace.size for trace in ours.traces)

    tracemalloc.start()
    try:
        early_bytes = refuse(range(50))
        late_bytes = refuse(range(50, 250))
    finally:
        tracemalloc.stop()
    assert late_bytes - early_bytes < 20_000


@pytest.mark.parametrize("is_held", [False, True])
def test_a_router_that_stops_logs_of_the_gate_only_if_a_request_waits_there(full_fleet, host, caplog, is_held):
    fleet = full_fleet()
    if is_held:
        fleet.hold("newcomer")
    with caplog.at_level(logging.INFO, logger="warmturn"):
        host.run(fleet.router.drain())
    said = [line for line in caplog.messages if "at the gate" in line]
    assert said == ["telling 1 request at the gate to try again"] * is_held
