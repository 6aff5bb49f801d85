"""A gap counts only beyond chance and drift."""

import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from warmturn.measure.noise import host_share, is_percentile_lower, latency_gap
from warmturn.measure.records import Run, UnloadedSpeed
from warmturn.measure.stored import load_run
from warmturn.report.runs import run_section
from warmturn.wire.kv import LegReport

STORED = load_run(Path(__file__).parents[1] / "stored" / "version-1" / "run")


def run_of(sessions, simulated=False, probe_s=None):
    """From each session's latencies."""
    records = [
        replace(STORED.records[0], session_id=str(index), latency_from_schedule_s=latency_s)
        for index, latencies_s in enumerate(sessions)
        for latency_s in latencies_s
    ]
    unloaded = probe_s and UnloadedSpeed(prefill_token_s=0.001, decode_step_s=0.01, probe_s=probe_s)
    return Run(replace(STORED.summary, simulated=simulated, unloaded=unloaded), records)


def test_the_margin_is_that_of_a_paired_t_test():
    # Darwin's differences in the heights of 15 pairs of plants, whose 95% interval is 20.93 ± 20.9.
    differences = [49, -67, 8, 16, 6, 23, 28, 41, 14, 29, 56, 24, 75, 60, -48]
    lower = run_of([[70 + 5 * index] for index in range(15)])
    higher = run_of([[70 + 5 * index + difference] for index, difference in enumerate(differences)])
    gap = latency_gap(lower, higher)
    assert (gap.size, gap.noise) == pytest.approx((20.93, 20.9), abs=0.05)


def test_many_turns_of_one_unlucky_session_are_one_sample():
    lower = run_of([[1.0] * 100] * 5)
    assert not latency_gap(lower, run_of([[1.0] * 100] * 4 + [[9.0] * 100])).is_clear
    assert latency_gap(lower, run_of([[1.0] * 80 + [9.0] * 20] * 5)).is_clear


def test_sub_agents_are_no_samples_of_their_own():
    lower, higher = run_of([[1.0]] * 5), run_of([[2.0]] * 5)
    as_one_family = [
        replace(run, records=[replace(record, parent_session_id="top") for record in run.records])
        for run in (lower, higher)
    ]
    assert (latency_gap(lower, higher).is_clear, latency_gap(*as_one_family).is_clear) == (True, False)


@pytest.mark.parametrize(
    ("one", "other", "noise"),
    [
        ({}, {}, 0.2),
        ({"simulated": True}, {"simulated": True}, 2 - 2 / 1.05),
        ({"probe_s": 0.4}, {"probe_s": 0.5}, 0.6),
        ({"probe_s": 0.5}, {"probe_s": 0.4}, 0.6),
    ],
)
def test_even_a_gap_in_every_session_must_exceed_the_drift(one, other, noise):
    assert latency_gap(run_of([[1.0]] * 5, **one), run_of([[2.0]] * 5, **other)).noise == pytest.approx(noise)


def timed_run(label, modelled_s, overrun_s=0.0, on_the_way_s=0.0, lateness_s=0.0, waited_s=0.0):
    leg = LegReport(0, 0, 0, 0, 0, 0.0, 0.0, 0.0, 0.0, modelled_s + overrun_s, overrun_s=overrun_s)
    latency_s = leg.decode_s + on_the_way_s + waited_s
    run = run_of([[latency_s + lateness_s]] * 5, simulated=True)
    times = {"latency_s": latency_s, "lateness_s": lateness_s, "waited_s": waited_s}
    latencies = replace(run.summary.latency_from_schedule_s, mean=latency_s + lateness_s)
    summary = replace(run.summary, label=label, latency_from_schedule_s=latencies)
    return Run(summary, [replace(record, legs=[leg], **times) for record in run.records])


@pytest.mark.parametrize("loss", ["overrun_s", "on_the_way_s", "lateness_s"])
def test_timed_workers_name_no_winner_on_a_gap_that_a_busy_host_explains(loss):
    idle = timed_run("idle", 1.0)
    busy = timed_run("busy", 0.8, **{loss: 0.8})
    assert latency_gap(idle, busy).noise == pytest.approx(1.6 - 1.6 / 1.05 + 0.8)
    section = run_section([idle, busy])
    assert section.finding.headline.startswith("There is no clear winner")
    assert any("not the model's: 50% under busy." in caveat for caveat in section.caveats)


def test_timed_workers_still_name_a_winner_on_a_gap_in_modelled_time_or_at_the_gate():
    quick = timed_run("quick", 1.0, overrun_s=0.05)
    for slow in (timed_run("slow", 1.3, overrun_s=0.05), timed_run("slow", 1.0, waited_s=0.4)):
        section = run_section([quick, slow])
        assert " wins, at 1.05 s" in section.finding.headline
        assert not any("not the model's" in caveat for caveat in section.caveats)


def test_the_host_has_no_share_in_a_wait_for_the_concurrency_limit_or_in_a_run_with_no_overruns():
    run = timed_run("limited", 1.0, lateness_s=1.0)
    limited = replace(run.summary, settings=run.summary.settings | {"concurrency_limit": 1})
    assert (host_share(run), host_share(Run(limited, run.records)), host_share(STORED)) == (0.5, 0, 0)


def test_runs_that_differ_by_chance_alone_are_seldom_told_apart():
    generator = random.Random(0)

    def by_chance():
        lucks = [generator.lognormvariate(0, 0.5) for _ in range(10)]
        return run_of([[luck * generator.expovariate(1) for _ in range(8)] for luck in lucks])

    gaps = [latency_gap(by_chance(), by_chance()) for _ in range(400)]
    assert 4 <= sum(abs(gap.size) > gap.noise for gap in gaps) <= 28


def test_a_percentile_that_one_turn_decides_is_not_clearly_lower():
    def latency_s(record):
        return record.latency_from_schedule_s

    lower = run_of([[1.0] * 10] * 10)
    one_slow_turn = run_of([[1.0] * 10] * 9 + [[1.0] * 9 + [9.0]])
    slow_turns_in_all = run_of([[1.0] * 8 + [9.0] * 2] * 10)
    assert not is_percentile_lower(lower, one_slow_turn, latency_s, 1.0, 9.0)
    assert is_percentile_lower(lower, slow_turns_in_all, latency_s, 1.0, 9.0)
