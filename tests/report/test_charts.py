"""The charts put values where their axes say."""

import random
import re
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from warmturn.measure.stored import load_run
from warmturn.report.axes import Axis, linear_axis, log_axis, number_label, share_label, time_label
from warmturn.report.charts import colour_of
from warmturn.report.run_charts import PHASE_COLOURS, distribution_charts, timeline_charts
from warmturn.report.svg import Plot, svg_of
from warmturn.wire.kv import LegReport

RUN = load_run(Path(__file__).parents[1] / "stored" / "version-1" / "run")
NO_TIME = LegReport(0, 0, 0, 0, 0, 0.0, 0.0, 0.0, 0.0, 0.0)


def numbers_in(text):
    return [float(number) for number in re.findall(r"-?[\d.]+", text)]


def label_positions(svg):
    return {text.text: numbers_in(text.get("transform"))[:2] for text in ElementTree.fromstring(svg).iter("text")}


def path_in(svg, colour):
    return ElementTree.fromstring(svg).find(f".//path[@stroke='{colour}']")


def run_of(turns, duration_s):
    """From pairs of a turn's start and its phases, all on one worker."""
    records = []
    for sent_s, phases_s in turns:
        legs = [replace(NO_TIME, **phases_s)]
        records.append(replace(RUN.records[0], sent_s=sent_s, latency_s=sum(phases_s.values()), legs=legs, worker="w"))
    return replace(RUN, summary=replace(RUN.summary, duration_s=duration_s, workers=[]), records=records)


@pytest.mark.parametrize(
    ("axis", "labels"),
    [
        (linear_axis(0, 1.02, share_label), "0% 20% 40% 60% 80% 100%"),
        (linear_axis(0, 0.33, number_label), "0 0.05 0.1 0.15 0.2 0.25 0.3"),
        (linear_axis(0.5, 3.5, number_label, least_step=1), "1 2 3"),
        (linear_axis(0, 0, number_label, least_step=1), "0 1"),
        (log_axis(0.001, 10, time_label), "1 ms 10 ms 100 ms 1 s 10 s"),
        (log_axis(2, 2.5, time_label), "2 s 3 s"),
    ],
)
def test_ticks_are_round_numbers(axis, labels):
    assert " ".join(axis.ticks.values()) == labels


def test_a_label_stays_text():
    hostile = '</text><script>"&'
    axis = Axis(0, 1, {0.5: hostile}, title=hostile)
    svg = svg_of([Plot(500, 100, axis, axis)])
    assert [text.text for text in ElementTree.fromstring(svg).iter("text")] == [hostile] * 3
    assert "<script" not in svg


def test_a_distribution_rises_at_each_time_by_its_share():
    run = run_of([(0.0, {"decode_s": seconds}) for seconds in (0.01, 0.1, 0.1, 1.0, 10.0)], 10.0)
    svg = distribution_charts([run])[-1].svg
    labels = label_positions(svg)
    corners = [numbers_in(corner) for corner in path_in(svg, colour_of(0)).get("d").split("L")]
    after_each_rise = [("10 ms", "20%"), ("100 ms", "40%"), ("100 ms", "60%"), ("1 s", "80%"), ("10 s", "100%")]
    assert corners[1::2] == [[labels[time][0], labels[share][1]] for time, share in after_each_rise]
    assert all(one[0] == next_one[0] or one[1] == next_one[1] for one, next_one in pairwise(corners))


def test_a_timeline_has_each_phase_at_its_time_and_shows_the_shortest_pull():
    (chart,) = timeline_charts([run_of([(20.0, {"pull_s": 1e-4, "prefill_s": 20.0, "decode_s": 40.0})], 100.0)])
    labels = label_positions(chart.svg)
    for phase, start, end in [("pulling", "20 s", "20 s"), ("prefill", "20 s", "40 s"), ("decode", "40 s", "80 s")]:
        bar = path_in(chart.svg, PHASE_COLOURS[phase])
        origin, _, scale, _ = numbers_in(bar.get("transform"))
        first, _, length = numbers_in(bar.get("d"))
        assert length > 0
        ends = [origin + scale * first, origin + scale * (first + length)]
        assert ends == pytest.approx([labels[start][0], labels[end][0]], abs=1.5)


def test_a_long_runs_charts_stay_small():
    generator = random.Random(0)
    phases_s = {"admission_wait_s": 10.0, "pull_s": 0.1, "prefill_s": 20.0, "decode_s": 40.0}
    run = run_of([(generator.uniform(0, 28_800), phases_s) for _ in range(30_000)], 28_900.0)
    charts = [*timeline_charts([run]), *distribution_charts([run])]
    assert 10_000 < sum(len(chart.svg or "") for chart in charts) < 500_000
