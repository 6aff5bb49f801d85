"""`warmturn replay` against servers that hold and refuse requests."""

import asyncio
import time
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from aiohttp import web
from msgspec.structs import replace
from support.full_fleets import turn
from support.http import call
from support.mocks import event
from support.traces import session, trace_file

from warmturn.measure.stored import load_run

NO_WAIT = "x-warmturn-no-wait"


def refusal(status=503, retry_after="0.05"):
    return web.Response(status=status, text="full", headers={"Retry-After": retry_after} if retry_after else {})


def gated_server(host, rule=lambda seen: None, held_s=0.0):
    """`rule` takes a request, and gives a refusal or None. Returns the flags that name the server, and its requests."""
    requests = []

    async def answer(request):
        body = await request.json()
        name = name_in(request.headers.get("x-smg-routing-key"))
        send = 1 + sum(each.body == body for each in requests)
        requests.append(SimpleNamespace(session=name, body=body, headers=request.headers, send=send))
        if (refused := rule(requests[-1])) is not None:
            return refused
        await asyncio.sleep(held_s)
        return web.Response(
            body=event(token_ids=[7] * body["max_tokens"], finish_reason="length"),
            headers={"Content-Type": "text/event-stream", "x-warmturn-waited-ms": str(round(1000 * held_s))},
        )

    return ["--router-url", host.mock({"/v1/completions": answer}).url, "--model", "m"], requests


def name_in(key):
    return key and unquote(key).partition("/")[2]


def family(turns=3, think_s=0.0):
    first, *later = session("helper", range(300, 300 + 10 * turns, 10), think_s=think_s)
    main = session("main", range(100, 100 + 10 * turns, 10), think_s=think_s)
    return [main, [replace(first, after="main1", think_s=think_s), *later]]


@pytest.mark.parametrize("status", [429, 503, 529])
def test_a_refused_turn_is_sent_again_as_it_was_and_every_wait_counts(host, replay, tmp_path, status):
    server, requests = gated_server(host, lambda seen: refusal(status) if seen.send < 3 else None, held_s=0.1)
    result = replay(trace_file(tmp_path, session("s", [100])), *server)

    record = result.records["s1"]
    assert (result.status, record["retries"], [each.send for each in requests]) == (0, 2, [1, 2, 3])
    assert 0.195 <= record["waited_s"] <= record["ttft_s"] + 0.005
    assert record["ttft_s"] <= record["latency_s"]
    assert result.summary["waits"]["newcomer_wait_s"]["max"] == record["waited_s"]


@pytest.mark.parametrize(
    ("status", "retry_after", "sends", "gave_up"),
    [
        (503, "0", 3, True),
        (503, "Sun, 06 Nov 1994 08:49:37 GMT", 3, True),
        (503, "Fri, 31 Dec 9999 23:59:59 GMT", 1, True),
        (503, "86400", 1, True),
        (500, "0", 1, False),
        *((503, value, 1, False) for value in (None, "soon", "-1", "nan", "inf", f"1 Jan {10**30} 00:00 GMT")),
        (503, f"1 Jan 2030 00:00 +{10**400}", 1, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_only_a_refusal_that_says_when_is_retried(host, replay, tmp_path, status, retry_after, sends, gave_up):
    server, requests = gated_server(host, lambda seen: refusal(status, retry_after))
    result = replay(trace_file(tmp_path, session("s", [100])), *server, "--max-retries", 2)
    assert (result.status, len(requests), result.records["s1"]["gave_up"]) == (1, sends, gave_up)
    assert result.records["s1"]["error"] == f"HTTP {status}: full"


def test_after_ten_retries_the_family_is_given_up_and_missed(host, replay, tmp_path, capsys):
    server, requests = gated_server(host, lambda seen: refusal(retry_after="0") if seen.session == "main" else None)
    result = replay(trace_file(tmp_path, *family(), session("other", [50, 60])), *server)
    assert Counter(each.session for each in requests) == {"main": 11, "other": 2}
    assert (result.summary["abandoned"], load_run(result.folder).summary.turns) == (5, 8)
    assert result.summary["attainment"] <= 0.25
    assert "5 of 8 turns were never sent" in capsys.readouterr().out


def test_side_calls_are_retried_and_given_up_too(host, replay, tmp_path):
    trace = trace_file(tmp_path, session("s", [100, 200]))
    habits = ["--habit", "side-calls", "--habit", "title-call", "--max-retries", 1]
    server, requests = gated_server(host, lambda seen: refusal() if seen.send == 1 else None)
    summary = replay(trace, *server, *habits).summary
    assert (len(requests), summary["side_calls"], summary["side_calls_failed"]) == (8, 2, 0)

    server, requests = gated_server(host, lambda seen: refusal(retry_after="0"))
    summary = replay(trace, *server, *habits).summary
    assert (summary["side_calls"], summary["side_calls_failed"]) == (1, 1)


STEADY = ["--time-scale", 100, "--warm-up-s", 20, "--steady-s", 40]


@pytest.mark.parametrize("load", [["--session-rate", 600], ["--agents", 12]])
def test_a_family_under_way_will_not_wait_and_is_left_out_if_refused(host, replay, tmp_path, load):
    def round_of(session_name):
        return int(session_name.split("@")[1])

    def is_refused(number):
        return number < 0 and number % 2

    server, requests = gated_server(host, lambda seen: refusal() if is_refused(round_of(seen.session)) else None)
    result = replay(trace_file(tmp_path, *family(turns=12, think_s=8)), *server, *STEADY, *load)

    rounds = defaultdict(list)
    for each in requests:
        rounds[round_of(each.session)].append(each.headers.get(NO_WAIT))
        parent = each.session.replace("helper", "main") if "helper" in each.session else None
        assert name_in(each.headers.get("x-parent-session-id")) == parent
    assert result.summary["sessions_left_out"] == sum(map(is_refused, rounds)) > 2
    for number, asked in rounds.items():
        assert asked[0] == ("true" if number < 0 else None)
        # The session and its sub-agent may both be out before either is answered.
        assert not any(asked[2:])
        assert len(asked) <= 2 or not is_refused(number)
    assert not any(is_refused(round_of(name)) for name in result.records)
    assert (result.status, result.summary["abandoned"], result.summary["measured_s"]) == (0, 0, 0.4)


@pytest.mark.parametrize(
    ("mode", "header"),
    [
        ("claude-code", "x-claude-code-session-id"),
        ("codex", "x-codex-parent-thread-id"),
        ("opencode", "x-parent-session-id"),
    ],
)
def test_a_sub_agent_whose_parent_turn_was_cut_off_names_it_as_its_client_does(host, replay, tmp_path, mode, header):
    server, requests = gated_server(host)
    trace = trace_file(tmp_path, *family(turns=12, think_s=8))
    replay(trace, *server, *STEADY, "--session-rate", 200, "--header-mode", mode)
    parents = {name_in(each.headers[header]) for each in requests if len(each.body["prompt"]) >= 300}
    assert {parent[:6] for parent in parents} - {"main@+"} == {"main@-"}


def test_a_closed_loop_through_our_router(host, replay, tmp_path):
    router = host.router(direct=[host.timed_worker()])
    trace = trace_file(tmp_path, *(session(name, [200, 300], output=2, think_s=0.05) for name in "ab"))
    load = ["--agents", 3, "--steady-s", 1.5, "--warm-up-s", 0]
    result = replay(trace, "--router-url", router.url, *load, "--pool-poll-interval-s", 0.2)

    records = list(result.records.values())
    assert (result.status, result.summary["peak_sessions"]) == (0, 3)
    assert result.summary["sessions"] > 3
    assert [each["sent_s"] - each["lateness_s"] for each in records if each["is_newcomer"]].count(0) == 3
    assert {(each["turn"], each["cached_tokens"], each["waited_s"]) for each in records} == {(1, 0, 0), (2, 192, 0)}
    polled = {name for each in result.lines("d-pool-timeseries.jsonl") for name in each["sessions"]}
    assert polled & {each["session_id"] for each in records}


@pytest.mark.parametrize("has_gate", [True, False])
def test_our_router_has_no_room_for_most_of_those_under_way(host, replay, tmp_path, has_gate):
    worker = host.timed_worker(max_cache_tokens=8192)
    router = host.router(direct=[worker], gate=has_gate)
    # The gate keeps room for sessions only once one that is dear to compute has paused and gone on.
    for _ in range(3):
        call(f"{router.url}/v1/completions", turn("earlier", 3000), {"x-session-id": "earlier"})
        time.sleep(0.1)
    trace = trace_file(tmp_path, session("s", range(1000, 1800, 2), output=1, think_s=50))
    # So slow a rate brings no newcomer, which would be held for longer than a test should take.
    load = ["--session-rate", 5, "--time-scale", 100, "--warm-up-s", 100, "--steady-s", 50]
    summary = replay(trace, "--router-url", router.url, *load).summary
    assert (summary["failed"], summary["waits"]["newcomers"]) == (0, 0)
    assert (summary["sessions_left_out"] > summary["sessions"]) if has_gate else not summary["sessions_left_out"]


def test_a_stored_steady_run_keeps_its_goodput_and_claims_no_waits():
    summary = load_run(Path(__file__).parents[1] / "stored" / "version-1" / "steady").summary
    assert summary.duration_s != summary.settings["steady_s"]
    assert summary.goodput_rps == pytest.approx(summary.attainment * summary.turns / summary.duration_s)
    assert (summary.waits, summary.measured_s, summary.has_waits) == (None, None, False)
