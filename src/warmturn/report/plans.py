"""A ranking of layouts, in words, figures and a chart of attainment against load."""

import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from warmturn.common.errors import flag_name
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.report.exhibit import Cell, Exhibit, Row
from warmturn.report.narrative import VIRTUAL_CAVEAT
from warmturn.sim.ranking import Ranked, Ranking

_CHART_COLUMNS, _CHART_ROWS = 64, 11
_MARKS = "ABCDEF"
_MUCH_SKIPPED_SHARE = 0.1


def name_of(candidate: Ranked) -> str:
    threshold = candidate.kvcache_direct_max_uncached_tokens
    return f"{candidate.mechanism}, {candidate.policy}, {candidate.workers_in_words}" + f", P past {threshold}" * bool(
        threshold
    )


def charted(ranking: Ranking) -> list[Ranked]:
    """The first three, and the best of each mechanism."""
    best_of = {each.mechanism: each for each in reversed(ranking.candidates)}
    return [each for index, each in enumerate(ranking.candidates) if index < 3 or best_of[each.mechanism] is each]


def plan_exhibit(ranking: Ranking) -> Exhibit:
    settings, winner = ranking.settings, ranking.candidates[0]
    caveats = [VIRTUAL_CAVEAT]
    skipped = f"{ranking.skipped_share:.1%} of the trace's turns are longer than the context, and were skipped."
    is_mostly_skipped = ranking.skipped_share > _MUCH_SKIPPED_SHARE
    if ranking.skipped_share and not is_mostly_skipped:
        caveats.append(skipped)
    if winner.sessions_per_hour:
        caveats.append(_how_to_check(ranking))
    return Exhibit(
        title=f"Simulated plan: {settings['model']} "
        f"within {settings['gpu_budget']} {settings['gpu']}, for {settings['engine']}",
        verdict=f"This ranking is of a part of your traffic: {skipped} " * is_mostly_skipped
        + _verdict(ranking.candidates),
        facts={
            "Workload": str(settings["trace"] or "generated agent trace"),
            "Costs": f"{settings['cost_origin']}; links of {settings['link_gb_per_s']:.3g} GB/s",
            "Sustained": f"{settings['attainment']:.4g} of turns with TTFT within {settings['slo_ttft_s']:g} s + "
            f"{settings['slo_ttft_prefill_factor']:g} x their ideal prefill "
            f"and TPOT within {settings['slo_tpot_ms']:g} ms, "
            f"at a mean latency under {settings['max_mean_latency_s']:g} s",
            "Search": f"{len(ranking.candidates)} layouts screened, and {ranking.pruned} more ruled out by an estimate",
        },
        caveats=caveats,
        columns=["", "sessions an hour", "over the seeds", "of the winner", "mean latency", "bound by"],
        sections={"": [_row(each, winner, settings) for each in ranking.candidates]},
    )


def text_chart(ranking: Ranking) -> str:
    candidates, target = charted(ranking), ranking.settings["attainment"]
    rates = [trial.sessions_per_hour for each in candidates for trial in each.trials]
    lowest, span = 1 - min(1.0, 2.5 * (1 - target)), max(rates) * 1.001
    target_row = round((1 - target) / (1 - lowest) * (_CHART_ROWS - 1))
    rows = [["-" if row == target_row else " "] * _CHART_COLUMNS for row in range(_CHART_ROWS)]
    for mark, each in reversed(list(zip(_MARKS, candidates, strict=False))):
        for trial in each.trials:
            row = min(round((1 - trial.attainment) / (1 - lowest) * (_CHART_ROWS - 1)), _CHART_ROWS - 1)
            rows[row][int(trial.sessions_per_hour / span * _CHART_COLUMNS)] = mark
    labels = {0: "100%", _CHART_ROWS - 1: f"<={lowest:.1%}", target_row: f"{target:.1%}"}
    lines = [
        "Attainment against load, simulated",
        *(f"{labels.get(index, ''):>8} |{''.join(row).rstrip()}" for index, row in enumerate(rows)),
    ]
    lines += [f"{'':9}+{'-' * _CHART_COLUMNS}", f"{'':9}0{f'{_rate(span)} sessions an hour':>{_CHART_COLUMNS}}"]
    return "\n".join(lines + [f"{mark:>10} {name_of(each)}" for mark, each in zip(_MARKS, candidates, strict=False)])


def _how_to_check(ranking: Ranking) -> str:
    settings = ranking.settings | {"session_rate": _rate(ranking.candidates[0].sessions_per_hour).replace(",", "")}
    given = [
        each.name
        for group in (LoadSettings, TargetSettings)
        for each in fields(group)
        if settings[each.name] != each.default
    ]
    advice = (
        f"To check the winner live, give `replay` {' '.join(f'{flag_name(name)} {settings[name]}' for name in given)}."
    )
    if settings["engine"] in ("vllm", "sglang"):
        advice += f" On {settings['engine']} it allows nothing for a turn's own prefill, so long ones will miss there."
    return advice + " It sends the skipped turns too, and they fail." * bool(ranking.skipped_share)


def _verdict(candidates: Sequence[Ranked]) -> str:
    winner, ties = candidates[0], [name_of(each) for each in candidates if each.ties_with_winner]
    if not winner.sessions_per_hour:
        return f"No layout meets the targets at any load that was tried: {winner.binds or 'mean latency'} binds."
    verdict = f"{name_of(winner)} sustains the most: {_rate(winner.sessions_per_hour)} sessions an hour"
    verdict += f", where {winner.binds} binds." if winner.binds else "."
    return verdict + (f" It ties with {'; '.join(ties)}." if ties else "")


def _row(candidate: Ranked, winner: Ranked, settings: dict[str, Any]) -> Row:
    rate, seeds = candidate.sessions_per_hour, candidate.by_seed
    noise = (
        f"{_rate(min(seeds))} to {_rate(max(seeds))}" if len(seeds) > 1 else "one seed" if seeds else "screened only"
    )
    share = "tie" if candidate.ties_with_winner else f"{rate / winner.sessions_per_hour:.0%}" if rate else ""
    figure = _rate(rate) if rate else f"under {_rate(candidate.trials[0].sessions_per_hour)}"
    figure = "at least " * (rate > 0 and candidate.trials[-1].attainment == 1 and not candidate.binds) + figure
    is_best = bool(rate) and (candidate is winner or candidate.ties_with_winner)
    # A layout can meet the targets by making its few long turns wait, and this shows it.
    passed = [
        each
        for each in candidate.trials
        if each.attainment >= settings["attainment"] and each.mean_latency_s <= settings["max_mean_latency_s"]
    ]
    latency = f"{passed[-1].mean_latency_s:.1f} s" if passed else ""
    return Row(name_of(candidate), [Cell(figure, is_best), *map(Cell, (noise, share, latency, candidate.binds or ""))])


def _rate(sessions_per_hour: float) -> str:
    """To three figures."""
    digits = 2 - math.floor(math.log10(sessions_per_hour)) if sessions_per_hour else 0
    return f"{round(sessions_per_hour, digits):,.{max(0, digits)}f}"
