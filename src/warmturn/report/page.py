"""The comparison as one HTML page that needs no network and no script."""

from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2

from warmturn.common.files import write_whole
from warmturn.measure.records import Record, Run
from warmturn.report import charts, narrative
from warmturn.report.table import TIE_RATIO, comparison

_DISTRIBUTIONS: dict[str, Callable[[Record], float | None]] = {
    "Time to first token, first turns": lambda record: record.ttft_s if record.turn == 1 else None,
    "Time to first token, later turns": lambda record: record.ttft_s if record.turn > 1 else None,
    "Time per output token": lambda record: record.tpot_s,
    "Latency of the whole turn": lambda record: record.latency_s,
}


def write_page(runs: Sequence[Run], path: Path) -> None:
    summaries = [run.summary for run in runs]
    duration_s = max(summary.duration_s for summary in summaries)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("warmturn.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("page.html").render(
        title=narrative.title(summaries),
        verdict=narrative.verdict(summaries),
        facts=narrative.facts(summaries),
        caveats=narrative.caveats(summaries),
        summaries=summaries,
        sections=comparison(summaries),
        tie_percent=round(100 * (TIE_RATIO - 1)),
        run_colours=charts.RUN_COLOURS,
        phase_colours=charts.PHASE_COLOURS,
        distributions={
            name: charts.distribution_chart(runs, seconds_of) for name, seconds_of in _DISTRIBUTIONS.items()
        },
        timelines=[(run.summary.label, charts.timeline_chart(run, duration_s)) for run in runs],
    )
    write_whole(path, page.encode(errors="replace"))
