"""A ranking of layouts, in words and figures."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from warmturn.common.errors import flag_name
from warmturn.common.masking import masked
from warmturn.cost.lookup import USUAL_HARDWARE
from warmturn.measure.comparison import TIE_RATIO
from warmturn.measure.settings import LIVE_MAX_THINK_S, LoadSettings, TargetSettings
from warmturn.plan_formats.ranking import DiskGain, Ranked, Ranking
from warmturn.report.narrative import VIRTUAL_CAVEAT
from warmturn.report.section import Cell, Row, Section, format_rate
from warmturn.sim.capacity import WORKING_DAY_S
from warmturn.sim.causes import GATE
from warmturn.sim.trial_monitor import MOST_WAITED_SHARE


def masked_commands(commands: str) -> str:
    """A plan's output tends to be kept and passed on, so it holds no secret."""
    shown = "\n".join(map(masked, commands.split("\n")))
    return f"# Secrets are masked. `print-launch --fleet` prints the file of --write-fleet with them.\n\n{shown}"


def plan_section(ranking: Ranking) -> Section:
    settings = ranking.settings
    winner = ranking.candidates[0]
    caveats = [VIRTUAL_CAVEAT]
    if ranking.skipped_share:
        caveats.append(f"{ranking.skipped_share:.1%} of the turns are longer than the context, and count as missed.")
    if winner.sessions_per_hour:
        caveats.append(_how_to_check(ranking))
    if winner.sessions_per_hour and ranking.has_follow_ups and ranking.disk_gain is None:
        caveats.append("With --engine vllm --kv-plugin, `plan` also says what a disk tier would gain.")
    return Section(
        title=f"Simulated plan: {settings['model']} "
        f"within {settings['gpu_budget']} {settings['gpu']}, for {settings['engine']}",
        verdict=" ".join([winner_in_words(ranking), *_on_disk_tier(ranking.disk_gain), *_changes_to_trace(ranking)]),
        facts={
            "Workload": f"{settings['trace'] or 'generated agent trace'}, {_pauses(ranking)}",
            "Types": settings["data_types"],
            "Costs": f"{settings['cost_origin']}; links of {settings['link']}",
            "Sustained": targets_in_words(settings),
            "Search": f"{len(ranking.candidates)} layouts screened, and {ranking.pruned} more ruled out by an estimate",
        },
        caveats=caveats,
        columns=["", "sessions an hour", "in shorter runs", "of the winner", "mean latency", "bound by"],
        row_groups={"": [_row(candidate, winner, settings) for candidate in ranking.candidates]},
    )


def targets_in_words(settings: dict[str, Any]) -> str:
    return (
        f"{100 * settings['attainment']:.4g}% of turns with TTFT within {settings['slo_ttft_s']:g} s + "
        f"{settings['slo_ttft_prefill_factor']:g} x their ideal prefill "
        f"and TPOT within {settings['slo_tpot_ms']:g} ms, "
        f"at a mean latency under {settings['max_mean_latency_s']:g} s, with no collapse{_on_waiting(settings)}"
    )


def _pauses(ranking: Ranking) -> str:
    limit_s = ranking.settings["max_think_s"]
    return f"with pauses cut to {limit_s:g} s" if ranking.pauses_cut else "with pauses as recorded"


def _changes_to_trace(ranking: Ranking) -> list[str]:
    changes = []
    if ranking.settings["leave_out_too_long"]:
        changes.append(f"{ranking.left_out:,} turns were left out for every layout, as longer than the context.")
    if ranking.pauses_cut:
        limit_s = ranking.settings["max_think_s"]
        changes.append(f"{ranking.pauses_cut:,} pauses were cut to {limit_s:g} s, so fewer caches went cold.")
    return changes


def _how_to_check(ranking: Ranking) -> str:
    settings = dict(ranking.settings)
    settings["session_rate"] = format_rate(ranking.candidates[0].sessions_per_hour).replace(",", "")
    # A live run would otherwise cut the long pauses.
    if settings["max_think_s"] is None and (ranking.longest_pause_s or 0) > LIVE_MAX_THINK_S:
        settings["max_think_s"] = math.ceil(ranking.longest_pause_s or 0)
    words = [shlex.join(["--model-path", settings["model"], "--hardware", settings["hardware"] or USUAL_HARDWARE])]
    for field in (*fields(LoadSettings), *fields(TargetSettings)):
        value = settings[field.name]
        if value != field.default:
            words.append(flag_name(field.name) if value is True else f"{flag_name(field.name)} {value}")
    return f"To check the winner live, give `replay` {' '.join(words)}."


def winner_in_words(ranking: Ranking) -> str:
    winner = ranking.candidates[0]
    if not winner.sessions_per_hour:
        verdict = f"No layout meets the targets at any load that was tried: {_binding(winner)}."
        if ranking.skipped_share:
            verdict += " Turns that are longer than the context miss: --leave-out-too-long plans for the others."
        return verdict
    hours = f"{ranking.settings['steady_s'] / 3600:.2g} h"
    rate = f"{format_rate(winner.sessions_per_hour)} sessions an hour"
    binds = f", where {_binding(winner)}" if winner.binds else ""
    if ranking.settings["steady_s"] >= WORKING_DAY_S or not ranking.has_follow_ups:
        verdict = f"{winner.in_words} sustains the most: {rate}{binds}. That held for {hours} on every seed."
    else:
        # The flag bounds the turns of the day.
        needed_turns = math.ceil(ranking.settings["confirm_turns"] * WORKING_DAY_S / ranking.settings["steady_s"])
        verdict = (
            f"{winner.in_words} serves the most: {rate}{binds}. That was run for only {hours}: "
            f"to know what it sustains for a working day, give --confirm-turns {needed_turns}."
        )
    ties = [candidate.in_words for candidate in ranking.candidates if candidate.ties_with_winner]
    return f"{verdict} It ties with {'; '.join(ties)}." if ties else verdict


def _on_disk_tier(gain: DiskGain | None) -> list[str]:
    if gain is None:
        return []
    tier = f"disk tier of {gain.disk_cache_bytes / 1e12:.3g} TB at {gain.disk_gb_per_s:g} GB/s for each worker"
    if not gain.without_disk:
        return [f"Without its {tier}, it meets the targets at no load that was tried."]
    ratio = gain.with_disk / gain.without_disk
    effect = "a tie" if 1 / TIE_RATIO <= ratio <= TIE_RATIO else f"{ratio:.2f} times as many"
    rates = f"{format_rate(gain.with_disk)} sessions an hour against {format_rate(gain.without_disk)} without"
    if gain.is_planned:
        return [f"Its {tier} gives {rates}, which is {effect}."]
    return [f"A {tier} (--disk-cache-bytes) would give {rates}, which is {effect}."]


def _on_waiting(settings: dict[str, Any]) -> str:
    if not settings.get("gate"):
        return ", and with no gate"
    return f", and with at most {MOST_WAITED_SHARE:.0%} of the sessions held at the gate"


def _binding(candidate: Ranked) -> str:
    if candidate.gate_bound is None:
        return f"{candidate.binds or 'mean latency'} binds"
    held = f"the gate holds sessions back, since {candidate.gate_bound} binds"
    return held if candidate.binds == GATE else f"{held}, and late turns wait most for {candidate.binds}"


def _bound_by(candidate: Ranked) -> str:
    bounds = []
    if candidate.gate_bound:
        bounds.append(f"{GATE} ({candidate.gate_bound})")
    if candidate.binds and candidate.binds != GATE:
        bounds.append(candidate.binds)
    return ", ".join(bounds)


def _row(candidate: Ranked, winner: Ranked, settings: dict[str, Any]) -> Row:
    rate = candidate.sessions_per_hour
    is_best = bool(rate) and (candidate is winner or candidate.ties_with_winner)
    share = f"{rate / winner.sessions_per_hour:.0%}" if rate else ""
    # A layout can meet the targets by making its few long turns wait, and this shows it.
    passed = [
        trial
        for trial in candidate.day_trials or candidate.trials
        if trial.strain(settings["attainment"], settings["max_mean_latency_s"]) <= 1
    ]
    cells = [
        Cell(_figure(candidate), is_best),
        Cell(_range_over_seeds(candidate.by_seed)),
        Cell("tie" if candidate.ties_with_winner else share),
        Cell(f"{passed[-1].mean_latency_s:.1f} s" if passed else ""),
        Cell(_bound_by(candidate)),
    ]
    return Row(candidate.in_words, cells)


def _figure(candidate: Ranked) -> str:
    trials = candidate.day_trials or candidate.trials
    if not candidate.sessions_per_hour:
        return f"under {format_rate(trials[0].sessions_per_hour)}"
    figure = format_rate(candidate.sessions_per_hour)
    return figure if candidate.day_trials else f"about {figure}"


def _range_over_seeds(rates: Sequence[float]) -> str:
    if not rates:
        return "screened only"
    if len(rates) == 1:
        return format_rate(rates[0])
    return f"{format_rate(min(rates))} to {format_rate(max(rates))}"
