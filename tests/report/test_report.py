import re

import pytest

from warmturn.measure.records import Record, Run
from warmturn.measure.settings import TargetSettings
from warmturn.measure.summary import summarise
from warmturn.report import narrative
from warmturn.report.page import write_page
from warmturn.report.runs import run_exhibit
from warmturn.report.terminal import print_exhibits
from warmturn.report.timeline import worker_timelines
from warmturn.wire.kv import LegReport

HOSTILE = "<script>[/]$x^$"
SETTINGS = {"model": HOSTILE, "trace": HOSTILE, "length_scale": 1, "time_scale": 1, "timing": "think", "seed": 0}
SETTINGS |= {"slo_ttft_s": 2, "slo_ttft_prefill_factor": 1.5, "slo_tpot_ms": 50, "max_mean_latency_s": 30}


def leg(pulled=0, pull_s=0.0, prefill_s=0.0, decode_s=0.0):
    return LegReport(0, pulled, 10 * pulled, 100 - pulled, 0, 0.0, pull_s, 0.0, prefill_s, decode_s)


def record(turn=1, sent_s=0.0, ttft_s=1.0, latency_s=2.0, **fields):
    usual = {"session_id": "s", "route": "direct", "worker": HOSTILE, "legs": [leg(prefill_s=ttft_s, decode_s=1.0)]}
    lengths = {
        "input_length": 100,
        "output_length": 5,
        "ideal_cached_tokens": 0,
        "cached_tokens": 0,
        "output_tokens": 5,
    }
    lengths |= {"ideal_cached_prompt_tokens": 0, "latency_from_schedule_s": latency_s}
    times = {"sent_s": sent_s, "lateness_s": 0.0, "ttft_s": ttft_s, "tpot_s": 0.01, "latency_s": latency_s}
    return Record(request_id=f"s{turn}", turn=turn, **usual | lengths | times | fields)


def run_of(label, *records):
    summary = summarise(
        records, label=label, partial=False, targets=TargetSettings(), workers=[], settings=SETTINGS, versions={}
    )
    return Run(summary, list(records))


def test_a_summary_keeps_first_turns_apart_and_failures_out_of_the_times():
    summary = run_of(
        "run",
        record(ttft_s=3.0, latency_s=4.0, route="prefill", legs=[leg(), leg(pulled=96)]),
        record(2, sent_s=5.0, ttft_s=0.5, latency_s=1.0),
        record(3, sent_s=7.0, ttft_s=0.5, latency_s=1.0, lateness_s=1.9),
        record(session_id="other", sent_s=1.0, latency_s=9.0, error="timed out"),
        record(session_id="late", sent_s=9.0, latency_s=1.0, error="timed out"),
    ).summary
    assert (summary.ttft_first_turn_s.mean, summary.ttft_later_turns_s.mean, summary.latency_s.mean) == (3, 0.5, 2)
    assert (summary.attainment, summary.goodput_rps, summary.failed, summary.peak_sessions) == (0.2, 0.1, 2, 2)
    assert (summary.tokens.computed, summary.tokens.moved, summary.tokens.moved_bytes) == (304, 96, 960)
    assert summary.routes == {"prefill": 1, "direct": 2}


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        (record(latency_s=4.0), "a had the lowest mean latency: 2.00 s, 50% below b."),
        (record(latency_s=2.05), "a and b tied for the lowest mean latency, at about 2.00 s."),
        (record(error="timed out"), None),
    ],
)
def test_the_verdict_calls_a_tie_a_tie_and_is_withheld_after_failures(other, verdict):
    assert narrative.verdict([run_of("a", record()).summary, run_of("b", other, other).summary]) == verdict


def test_a_timeline_puts_each_leg_on_its_worker_and_stacks_overlaps():
    legs = [leg(prefill_s=1.0), leg(pull_s=0.25, decode_s=0.5)]
    timelines = worker_timelines(
        [
            record(legs=legs, worker="d", prefill_worker="p"),
            record(sent_s=1.5, worker="d"),
            record(sent_s=9.0, worker="d"),
        ]
    )
    assert [(each.phase, each.start_s) for each in timelines["p"]] == [("prefill", 0)]
    assert [(each.phase, each.start_s, each.lane) for each in timelines["d"] if each.phase != "decode"] == [
        ("pulling", 1.25, 0),
        ("prefill", 1.5, 1),
        ("prefill", 9, 0),
    ]


def test_users_text_stays_text_and_the_page_needs_no_network(tmp_path, capsys):
    runs = [run_of(HOSTILE, record(), record(2, route=HOSTILE)), run_of("failed", record(error=HOSTILE))]
    write_page(runs, [], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert page.count("&lt;script&gt;[/]$x^$") >= 6
    assert page.count("<svg") == 5
    assert not re.search(r'(src|href)="(?!#|data:)', page)
    assert "1 of 1 turns failed" in page

    print_exhibits([run_exhibit(runs)])
    assert f"First failure, s1: {HOSTILE}" in capsys.readouterr().out
