"""What came of comparing some runs, in plain words and one picture."""

import math
from collections.abc import Callable, Sequence

from warmturn.measure.comparison import warm_share
from warmturn.measure.noise import Gap, latency_gap
from warmturn.measure.records import Run, Summary
from warmturn.report.section import NOT_MEASURED, Bar, BarRow, MainFinding, format_seconds, format_whole_share
from warmturn.routing.config import Mechanism
from warmturn.routing.model import Role

_COLUMNS = ["Mean time for a turn", "Turns on target", "Later turns that stayed warm"]
_REPLICAS_BY_POLICY = {"default": "replicas in rotation", "sticky": "replicas with sticky sessions"}
# Runs whose shares of warm turns are closer than this are not set against each other.
_NOTABLE_WARM_GAP = 0.1


def fastest_first(runs: Sequence[Run]) -> list[Run]:
    """Returns only the runs that can be ranked."""
    ranked = [run for run in runs if run.summary.can_be_ranked and run.summary.latency_from_schedule_s]
    return sorted(ranked, key=_mean_s)


def finding_of(runs: Sequence[Run]) -> MainFinding | None:
    ranked = fastest_first(runs)
    if len(ranked) < 2:
        return None
    fastest, *others = ranked
    gaps = [latency_gap(fastest, other) for other in others]
    tied = [other for other, gap in zip(others, gaps, strict=True) if not gap.is_clear]
    slower = [other for other, gap in zip(others, gaps, strict=True) if gap.is_clear]
    headline = _headline(fastest, tied, slower)
    if len(ranked) < len(runs):
        headline += " That leaves out the runs that cannot be ranked."
    if any(math.isinf(gap.noise) for gap in gaps):
        headline += " It takes several sessions to tell a gap from noise."
    warm_shares = list(map(warm_share, ranked))
    longest_s = _mean_s(ranked[-1])
    return MainFinding(
        headline=headline,
        details=[*_clear_gaps(fastest, slower), *_staying_warm(ranked, warm_shares)],
        columns=_COLUMNS,
        rows=[
            _bar_row(run, gap, share, longest_s)
            for run, gap, share in zip(ranked, [None, *gaps], warm_shares, strict=True)
        ],
    )


def _headline(fastest: Run, tied: list[Run], slower: list[Run]) -> str:
    if not tied:
        return f"{_named(fastest)} wins, at {_mean_in_words(fastest)} a turn."
    leaders = [fastest, *tied]
    names = _listed(leaders, _named)
    times = _listed(leaders, _mean_in_words)
    if slower:
        return f"{names} were the fastest, at {times} a turn, with no clear winner between them."
    return f"There is no clear winner: {names} are within noise of each other, at {times} a turn."


def _clear_gaps(fastest: Run, slower: list[Run]) -> list[str]:
    if not slower:
        return []

    def lead_over(run: Run) -> str:
        less = "less time" if run is slower[0] else "less"
        return f"{1 - _mean_s(fastest) / _mean_s(run):.0%} {less} than under {run.summary.label}"

    return [f"Beyond the noise, a turn under {fastest.summary.label} took {_listed(slower, lead_over)}."]


def _staying_warm(runs: list[Run], warm_shares: list[float | None]) -> list[str]:
    """Sets the run that moved the most sessions, or else the fastest, against the coldest."""
    shares = [(run.summary, share) for run, share in zip(runs, warm_shares, strict=True) if share is not None]
    if not shares:
        return []
    mover, mover_share = max(shares, key=lambda each: _move_count(each[0]))
    coldest, coldest_share = min(shares, key=lambda each: each[1])
    is_colder = mover_share - coldest_share > _NOTABLE_WARM_GAP
    if not (_move_count(mover) or is_colder):
        return []
    sentence = f"Under {mover.label}, {format_whole_share(mover_share)} of later turns found their history cached"
    if _move_count(mover):
        sentence += f", and {_move_count(mover):,} of its {mover.requests:,} turns pulled a cache from another worker"
    if is_colder:
        return [f"{sentence}. Under {coldest.label}, {format_whole_share(coldest_share)} found it."]
    return [f"{sentence}."]


def _bar_row(run: Run, gap: Gap | None, warm: float | None, longest_s: float) -> BarRow:
    """`gap` is to the fastest run, which has none."""
    time_text = _mean_in_words(run)
    if gap and not gap.is_clear:
        time_text += ", a tie"
    bars = [Bar(time_text, _mean_s(run) / longest_s), _share_bar(run.summary.attainment), _share_bar(warm)]
    return BarRow(run.summary.label, _layout_in_words(run.summary) or "", bars)


def _share_bar(share: float | None) -> Bar:
    return Bar(NOT_MEASURED, 0.0) if share is None else Bar(format_whole_share(share), share)


def _layout_in_words(summary: Summary) -> str | None:
    """None for a server that the run did not start, since it does not say how it routes."""
    if summary.settings.get("router_url"):
        return None
    match summary.settings.get("mechanism"):
        case Mechanism.PD_DISAGGREGATION:
            return "a prefill worker for every turn"
        case Mechanism.PD_COLO:
            return _REPLICAS_BY_POLICY.get(str(summary.settings.get("policy")), "replicas that move no cache")
        case Mechanism.KVCACHE_CENTRIC if any(worker.role == Role.PREFILL for worker in summary.workers):
            return "a prefill worker for some turns"
        case Mechanism.KVCACHE_CENTRIC if _move_count(summary):
            return "replicas that move caches"
    return None


def _named(run: Run) -> str:
    layout = _layout_in_words(run.summary)
    return f"{run.summary.label} ({layout})" if layout else run.summary.label


def _listed(runs: list[Run], words_for: Callable[[Run], str]) -> str:
    *earlier, last = map(words_for, runs)
    return f"{', '.join(earlier)} and {last}" if earlier else last


def _move_count(summary: Summary) -> int:
    return summary.routes.get("move", 0)


def _mean_s(run: Run) -> float:
    assert run.summary.latency_from_schedule_s
    return run.summary.latency_from_schedule_s.mean


def _mean_in_words(run: Run) -> str:
    return format_seconds(_mean_s(run))
