import json
import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from warmturn.measure.comparison import compare_runs
from warmturn.measure.records import Record, Run, summary_path
from warmturn.measure.settings import TargetSettings
from warmturn.measure.slow_turns import slowest_turns
from warmturn.measure.stored import load_run
from warmturn.measure.summary import summarise
from warmturn.report.charts import colour_of
from warmturn.report.page import write_page
from warmturn.report.runs import group_runs, run_section
from warmturn.report.terminal import print_sections
from warmturn.report.timeline import worker_timelines
from warmturn.wire.kv import LegReport

STORED = Path(__file__).parents[1] / "stored" / "version-1"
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


def run_of(label, *records, settings=SETTINGS, partial=False, **counts):
    summary = summarise(
        records,
        label=label,
        partial=partial,
        targets=TargetSettings(),
        workers=[],
        settings=settings,
        versions={},
        **counts,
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


def sessions(*latencies_s, **fields):
    """Of one turn each."""
    return [
        replace(record(latency_s=latency_s, session_id=f"s{index}", **fields), request_id=f"s{index}#1")
        for index, latency_s in enumerate(latencies_s)
    ]


@pytest.mark.parametrize(
    ("others", "headline", "details"),
    [
        (
            {"b": [4, 4, 4]},
            "a wins, at 2.00 s a turn.",
            ["Beyond the noise, a turn under a took 50% less time than under b."],
        ),
        (
            {"b": [2.1] * 3},
            "There is no clear winner: a and b are within noise of each other, at 2.00 s and 2.10 s a turn.",
            [],
        ),
        (
            {"b": [2, 2, 8]},
            "There is no clear winner: a and b are within noise of each other, at 2.00 s and 4.00 s a turn.",
            [],
        ),
        (
            {"d": [8] * 3, "c": [4] * 3, "b": [2.1] * 3},
            "a and b were the fastest, at 2.00 s and 2.10 s a turn, with no clear winner between them.",
            ["Beyond the noise, a turn under a took 50% less time than under c and 75% less than under d."],
        ),
    ],
)
def test_a_winner_is_named_only_beyond_the_noise(others, headline, details):
    runs = [run_of(label, *sessions(*latencies_s)) for label, latencies_s in ({"a": [2, 2, 2]} | others).items()]
    finding = run_section(runs).finding
    assert (finding.headline, finding.details) == (headline, details)
    assert winners(*runs) == ({"a"} if "wins" in headline else set())


def test_one_session_names_no_winner_and_says_why():
    runs = [run_of("a", record()), run_of("b", record(latency_s=40.0))]
    assert "several sessions" in run_section(runs).finding.headline
    assert winners(*runs) == set()


@pytest.mark.parametrize(("measured_s", "rate_rows"), [(None, []), (10.0, ["Good turns a second"])])
def test_each_row_is_judged_by_its_own_noise(measured_s, rate_rows):
    late = run_of("late", *sessions(4, 4, 4, ttft_s=3.0), measured_s=measured_s)
    prompt = run_of("prompt", *sessions(3, 3, 5, ttft_s=1.0), measured_s=measured_s)
    rows = [row for rows in run_section([late, prompt]).row_groups.values() for row in rows]
    assert {row.name for row in rows if row.cells[1].is_best} == {
        "TTFT of first turns, p50",
        "TTFT of first turns, p90",
        "Turns on target",
        *rate_rows,
    }


def test_the_page_and_the_terminal_open_with_the_finding_and_its_picture(tmp_path, capsys):
    later = {"turn": 2, "ideal_cached_tokens": 900, "input_length": 1000}
    moved = sessions(2, 2, 2, 2, cached_tokens=896, route="move", **later)
    cold = sessions(4, 4, 4, 4, cached_tokens=0, **later)
    cold[0] = replace(cold[0], cached_tokens=896)
    runs = [
        run_of("rr", *cold, settings=SETTINGS | {"mechanism": "pd-colo", "policy": "default"}),
        run_of("ours", *moved, settings=SETTINGS | {"mechanism": "kvcache-centric"}),
    ]
    write_page(runs, [], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    print_sections([run_section(runs)])
    in_order = [
        "ours (replicas that move caches) wins, at 2.00 s a turn.",
        "Under ours, 100% of later turns found their history cached, and 4 of its 4 turns pulled a cache",
        "Under rr, 25% found it.",
        "Turns on",
        "Workload",
        "TTFT of later turns",
    ]
    for text in (page, capsys.readouterr().out):
        assert sorted(in_order, key=text.index) == in_order
    widths = [float(width) for width in re.findall(r'class="bar" style="width: ([\d.]+)%', page)]
    assert [width / max(widths) for width in widths] == [0.5, 1, 1, 1, 1, 0.25]


QUICK = {"ttft_s": 0.1, "latency_s": 0.2}


def winners(*runs):
    """The runs that are marked best in any row."""
    rows = [row for rows in run_section(runs).row_groups.values() for row in rows]
    return {run.summary.label for row in rows for run, cell in zip(runs, row.cells, strict=True) if cell.is_best}


@pytest.mark.parametrize(
    ("lazy", "attainment"),
    [
        (run_of("lazy", record(**QUICK), skipped=3), 0.25),
        (run_of("lazy", record(**QUICK), unfinished=1, partial=True), 0.5),
        (run_of("lazy", record(**QUICK), record(2, error="HTTP 429")), 0.5),
        (run_of("lazy", *[record(**QUICK)] * 99, record(output_tokens=4, **QUICK)), 0.99),
        (run_of("lazy", record(prompt_tokens=99, **QUICK)), 0),
        (run_of("lazy", record(output_tokens=None, **QUICK)), None),
    ],
)
def test_a_run_that_did_less_wins_nothing_and_the_others_are_still_ranked(lazy, attainment):
    whole = run_of("whole", *sessions(2, 2))
    slow = run_of("slow", *sessions(4, 4))
    assert (lazy.summary.attainment, bool(lazy.summary.sustained)) == (attainment, False)
    assert (run_section([lazy, whole]).finding, winners(lazy, whole)) == (None, set())
    assert winners(lazy, whole, slow) == {"whole"}
    section = run_section([lazy, whole, slow])
    assert section.finding.headline.startswith("whole wins, at 2.00 s a turn. That leaves out")
    assert [row.name for row in section.finding.rows] == ["whole", "slow"]
    assert any(caveat.startswith("lazy is not ranked") for caveat in section.caveats)


def test_a_turn_that_was_cut_short_is_not_paired():
    comparison = compare_runs([record(), record(2)], [record(), record(2, output_tokens=1, **QUICK)])
    assert (comparison.paired, comparison.changes["latency_s"].lower_share) == (1, 0)


@pytest.mark.parametrize(
    ("other", "is_together"),
    [
        (run_of("b", record(ideal_prefill_s=0.5, latency_s=9.0), record(2)), True),
        (run_of("b", record(ideal_prefill_s=0.7)), False),
        (run_of("b", record()), False),
        (run_of("b", record(ideal_prefill_s=0.5), left_out=1), False),
        (run_of("b", record(ideal_prefill_s=0.5), settings=SETTINGS | {"workload_id": "other"}), False),
    ],
)
def test_only_runs_on_the_same_terms_are_ranked_together(other, is_together):
    assert len(group_runs([run_of("a", record(ideal_prefill_s=0.5)), other])) == (1 if is_together else 2)


def test_without_a_factor_the_ideal_prefill_parts_no_runs():
    settings = SETTINGS | {"slo_ttft_prefill_factor": 0}
    assert len(group_runs([run_of("a", record(ideal_prefill_s=each), settings=settings) for each in (0.5, 0.7)])) == 1


def test_a_stored_run_that_skipped_turns_is_judged_anew(tmp_path):
    records = shutil.copytree(STORED / "run", tmp_path / "run") / "metrics.jsonl"
    stored = json.loads(summary_path(records).read_text()) | {"skipped": 9}
    summary_path(records).write_text(json.dumps(stored))
    assert (stored["requests"], stored["attainment"], stored["sustained"]) == (3, 1, True)
    run = load_run(records)
    summary = run.summary
    assert (summary.attainment, summary.sustained, summary.can_be_ranked) == (0.25, False, False)
    assert summary.latency_s.mean == stored["latency_s"]["mean"]
    assert run_section([run]).facts["Workload"].endswith("12 turns")


def test_runs_that_differ_from_most_are_named_in_the_facts():
    policies = {"a": "cost", "b": "sticky", "c": "cost"}
    facts = run_section(
        [run_of(name, record(), settings=SETTINGS | {"policy": policies[name]}) for name in "abc"]
    ).facts
    assert {name: fact for name, fact in facts.items() if "Policy" in name} == {
        "Policy, b": "sticky",
        "Policy, the others": "cost",
    }


def test_a_run_that_did_not_count_its_cut_pauses_still_states_the_limit():
    run = run_of("a", record(), settings=SETTINGS | {"max_think_s": 300.0})
    assert run_section([run]).facts["Pauses"] == "any over 300 s were cut to that"


def test_a_stored_run_keeps_its_verdict_unless_a_turn_was_cut_short(tmp_path):
    stored = json.loads((STORED / "run" / "metrics.jsonl.summary.json").read_text())
    summary = load_run(STORED / "run").summary
    assert (summary.attainment, summary.goodput_rps, summary.sustained) == (1, stored["goodput_rps"], True)

    records = shutil.copytree(STORED / "run", tmp_path / "run") / "metrics.jsonl"
    records.write_text(records.read_text().replace('"output_tokens":14', '"output_tokens":13', 1))
    summary = load_run(records).summary
    assert (summary.attainment, summary.cut_short, summary.can_be_ranked) == (2 / 3, 1, False)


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


def test_runs_that_got_through_other_turns_are_not_compared_turn_for_turn(tmp_path):
    runs = [run_of("few", record()), run_of("many", record(latency_s=4.0), record(2, latency_s=4.0))]
    write_page(runs, [], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "got through 1 to 2 turns" in page
    assert not any(words in page for words in ("on the same requests", "Mean time for a turn"))


def test_every_run_has_a_colour_of_its_own():
    assert len(set(map(colour_of, range(81)))) == 81


WARM = {"input_length": 9000, "ideal_cached_tokens": 8000, "ideal_cached_prompt_tokens": 7000, "worker": "d"}


@pytest.mark.parametrize(
    ("fields", "cache"),
    [
        ({}, "Missed 8,000 tokens: d evicted them between 2.0 s and 50.0 s into the run"),
        ({"worker": "e", "source_worker": "d"}, "d evicted them"),
        ({"worker": "e"}, "the turn before ran on d, and nothing was pulled"),
        ({"legs": [replace(leg(), pull_error="timed out")]}, "a pull failed (timed out)"),
        ({"legs": [replace(leg(), matched_tokens=8000)]}, "no checkpoint"),
        ({"legs": [leg(), replace(leg(), cached_tokens=8000)], "prefill_worker": "p"}, "d had them, but p did not"),
        ({"cached_tokens": 7000}, "the answer before it was not kept"),
        ({"cached_tokens": 7990}, "No miss: 1,000 tokens were new"),
        ({"ideal_cached_tokens": 0}, "its history was rewritten"),
        ({"session_id": "other"}, "the turn before has no record"),
        ({"cached_tokens": None}, "did not say"),
        ({"error": "HTTP 500"}, "It failed: HTTP 500"),
    ],
)
def test_a_slow_turn_says_why_it_missed_its_cache(fields, cache):
    records = [record(input_length=7000, worker="d"), record(2, sent_s=50.0, ttft_s=9.0, **WARM | fields)]
    (slowest,) = slowest_turns(records, 1)
    assert cache in slowest.cache


def test_a_slow_turns_phases_add_up_to_its_wait():
    legs = [replace(leg(prefill_s=64.0), admission_wait_s=19.0, compute_wait_s=39.0), leg(pull_s=0.5, decode_s=7.0)]
    slow, _ = slowest_turns([record(), record(2, ttft_s=126.0, lateness_s=1.0, waited_s=2.0, legs=legs)], 5)
    phases_s = {"client": 1, "gate": 2, "admission": 19, "fetching": 0.5, "queued": 39, "prefill": 64, "other": 1.5}
    assert (slow.wait_s, slow.phases_s) == (127, phases_s)


def test_users_text_stays_text_and_the_page_needs_no_network(tmp_path, capsys):
    runs = [run_of(HOSTILE, record(), record(2, route=HOSTILE)), run_of("failed", record(error=HOSTILE))]
    write_page(runs, [], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert page.count("&lt;script&gt;[/]$x^$") >= 6
    assert page.count("<svg") == 5
    assert not re.search(r'(src|href)="(?!#|data:)', page)
    assert "1 of 1 turns failed" in page

    print_sections([run_section(runs)])
    assert f"First failure, s1: {HOSTILE}" in capsys.readouterr().out


@pytest.mark.parametrize(("second_host", "is_shared"), [("10.0.0.1", True), ("10.0.0.2", False)])
def test_workers_share_a_device_only_on_one_host(second_host, is_shared):
    stored = load_run(STORED / "run")
    worker = stored.summary.workers[0]
    worker = replace(worker, profile=replace(worker.profile, engine="builtin", placement="cuda:0"))
    workers = [replace(worker, url="http://10.0.0.1:8001"), replace(worker, url=f"http://{second_host}:8002")]
    caveats = run_section([Run(replace(stored.summary, workers=workers), stored.records)]).caveats
    assert any("Workers share cuda:0" in caveat for caveat in caveats) == is_shared
