"""Goodput past capacity, with our gate, with none and with three published ones. Simulated.

python benchmarks/overload.py claude-code-all/ [PART ...] [--half tuning] [--cache FOLDER]

The fleet is the policy study's, with default flags. Each load is that of
`simulate --session-rate R --steady-s 2400 --max-think-s 300 --leave-out-too-long`, or of `--agents N` in its place.
Tables go to standard output as Markdown, and each run to standard error as it ends. The parts:

  overload     1.5, 2 and 4 times capacity
  light        three quarters of capacity
  recovery     after losing 2 of 8 workers, and after a burst
  closed-loop  2 and 4 times the agents that fit, beside the published gates
  tuning       the search for the published gates' constants. It runs only if named, and only on the tuning half
"""

import argparse
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from overload_baselines import PUBLISHED, TUNED, Tuning, in_words
from overload_runs import (
    BURST_S,
    BURST_TIMES,
    EVENT_STARTS_S,
    LOST_WORKERS,
    Baseline,
    Conditions,
    Event,
    Experiment,
    Figures,
    Product,
    Results,
    results_for,
)
from overload_sweep import Sweep, Ungated, mean_attainment, mean_goodput, sweep_all
from policy_study import GPUS, held_out_half, tuning_half

from warmturn.common.statistics import Distribution
from warmturn.trace.load import load_trace

OPEN_LOOPS = {
    "cut": Sweep("Pauses cut to 300 s", Conditions(), first_load=155, step=5),
    "recorded": Sweep("Recorded pauses", Conditions(max_think_s=None), first_load=120, step=10),
    "no-host": Sweep("No host tier", Conditions(host_tiers=0), first_load=50, step=5),
    "large-host": Sweep("Host tier of 64 times", Conditions(host_tiers=64), first_load=170, step=10),
}
CLOSED_LOOPS = {
    "cut": Sweep("Agents, pauses cut to 300 s", Conditions(is_closed_loop=True), first_load=152, step=8),
    # The lease gate's author measured it so.
    "short": Sweep(
        "Agents, pauses cut to 10 s", Conditions(max_think_s=10, is_closed_loop=True), first_load=60, step=4
    ),
}
FEWER_WORKERS = Sweep(f"{GPUS - LOST_WORKERS} workers", Conditions(workers=GPUS - LOST_WORKERS), first_load=115, step=5)
HALVES = {"tuning": tuning_half, "held-out": held_out_half}

OVERLOADS = (1.5, 2, 4)
LIGHT_LOAD = 0.75
CROWDS = (2, 4)
# From an event's end.
RECOVERED_MINUTES = range(5, 15)


@dataclass(frozen=True)
class Row:
    label: str
    sweep: Sweep
    experiment: Experiment


@dataclass(frozen=True)
class Findings:
    ungated: dict[Sweep, Ungated]
    results: Results

    def row(self, label: str, sweep: Sweep, times: float, gate: Product | Baseline, event: Event | None = None) -> Row:
        """At a multiple of the sweep's capacity."""
        return Row(label, sweep, Experiment(sweep.conditions, round(times * self.ungated[sweep].capacity), gate, event))

    def runs(self, row: Row) -> list[Figures]:
        return self.results[row.experiment]


def overload_rows(found: Findings, sweep: Sweep) -> list[Row]:
    gated = [found.row(f"{times:g} times", sweep, times, Product.GATED) for times in OVERLOADS]
    return [found.row(f"{OVERLOADS[0]:g} times, no gate", sweep, OVERLOADS[0], Product.UNGATED), *gated]


def print_overload(found: Findings, rows: list[Row]) -> None:
    lines = []
    for row in rows:
        runs = found.runs(row)
        peak = found.ungated[row.sweep].peak
        lines.append(
            {
                "Setting": row.sweep.title,
                "Load": row.label,
                "Sessions an hour": row.experiment.load,
                "Good turns/s": goodput_in_words(runs),
                "Of the peak": share(mean_goodput(runs), mean_goodput(peak)),
                "Mean prompt, of the peak's": share(mean_good_prompt(runs), mean_good_prompt(peak)),
            }
            | waits_in_words(runs)
        )
    print_table("Past capacity", lines, text_columns=2)


def light_rows(found: Findings, sweep: Sweep) -> list[Row]:
    return [found.row(gate, sweep, LIGHT_LOAD, gate) for gate in Product]


def print_light(found: Findings, rows: list[Row]) -> None:
    lines = []
    for row in rows:
        runs = found.runs(row)
        newcomers = sum(run.waits.newcomers for run in runs)
        waited = sum(run.waits.newcomers_waited for run in runs)
        lines.append(
            {
                "Setting": row.sweep.title,
                "Gate": row.label,
                "Sessions an hour": row.experiment.load,
                "On target": f"{mean_attainment(runs):.2%}",
                "Newcomers that waited": f"{waited} of {newcomers}",
                "Share": share(waited, newcomers, places=1),
            }
        )
    print_table("At three quarters of capacity", lines, text_columns=2)


def recovery_rows(found: Findings, sweep: Sweep) -> list[Row]:
    if sweep is FEWER_WORKERS:
        return []
    events = {Event.LOSS: f"{LOST_WORKERS} of {GPUS} workers lost", Event.BURST: f"Burst at {BURST_TIMES} times"}
    disturbed = [found.row(label, sweep, 1, gate, event) for event, label in events.items() for gate in Product]
    return [found.row("None", sweep, 1, Product.UNGATED), *disturbed]


def print_recovery(found: Findings, rows: list[Row]) -> None:
    lines = []
    by_minute = {}
    for row in rows:
        runs = found.runs(row)
        event = row.experiment.event
        ends_minute = (EVENT_STARTS_S + (BURST_S if event is Event.BURST else 0)) // 60
        window = [fmean(run.goodput_by_minute[ends_minute + each] for each in RECOVERED_MINUTES) for run in runs]
        possible = mean_goodput(found.ungated[FEWER_WORKERS if event is Event.LOSS else row.sweep].peak)
        lines.append(
            {
                "Event": row.label,
                "Gate": row.experiment.gate,
                "Good turns/s, 5 to 15 minutes after": spread_in_words(window),
                "That fleet's peak": f"{possible:.2f}",
                "Of the peak": share(fmean(window), possible),
            }
            | waits_in_words(runs)
        )
        minutes = zip(*(run.goodput_by_minute for run in runs), strict=True)
        by_minute[f"{row.label}, {row.experiment.gate.lower()}"] = [share(fmean(each), possible) for each in minutes]
    print_table("Recovery, at capacity", lines, text_columns=2)

    first_minute = -EVENT_STARTS_S // 60
    minute_lines = [
        {"Minute from the event's start": minute} | dict(zip(by_minute, shares, strict=True))
        for minute, shares in enumerate(zip(*by_minute.values(), strict=True), first_minute)
    ]
    print_table("Goodput by the minute, as a share of the peak of the fleet that is left", minute_lines, text_columns=0)


def closed_loop_rows(found: Findings, sweep: Sweep) -> list[Row]:
    tuned = {f"{name}, tuned": baseline for name, baseline in TUNED[sweep.conditions.max_think_s].items()}
    gates = {gate: gate for gate in Product} | PUBLISHED | tuned
    return [found.row(label, sweep, times, gate) for times in CROWDS for label, gate in gates.items()]


def print_closed_loop(found: Findings, rows: list[Row]) -> None:
    for sweep in dict.fromkeys(row.sweep for row in rows):
        own_rows = [row for row in rows if row.sweep is sweep]
        baselines = [row for row in own_rows if isinstance(row.experiment.gate, Baseline)]
        lines = []
        for row in own_rows:
            runs = found.runs(row)
            rivals = [found.runs(each) for each in baselines if each.experiment.load == row.experiment.load]
            lines.append(
                {
                    "Gate": row.label,
                    "Agents": row.experiment.load,
                    "Good turns/s": goodput_in_words(runs),
                    "Of the best baseline's": share(mean_goodput(runs), max(map(mean_goodput, rivals))),
                    "Mean prompt, of the peak's": share(
                        mean_good_prompt(runs), mean_good_prompt(found.ungated[sweep].peak)
                    ),
                    "Follow-ups' TTFT p50, s": worst((run.waits.follow_up_ttft_s for run in runs), "p50"),
                }
                | waits_in_words(runs)
            )
        print_table(sweep.title, lines, text_columns=1)
        for name, baseline in TUNED[sweep.conditions.max_think_s].items():
            print(f"- {name}, tuned: {in_words(baseline)}.")


def tune_baselines(found: Findings, sweep: Sweep) -> None:
    loads = [times * found.ungated[sweep].capacity for times in CROWDS]
    tuning = Tuning(found.results, sweep.conditions, loads)
    tuning.run()
    lines = []
    for name, finalists in tuning.finalists.items():
        for baseline in dict.fromkeys([*finalists, *tuning.tried[name]]):
            lines.append(
                {
                    "Gate": name,
                    "Constants": in_words(baseline),
                    "In use": "yes" if baseline == TUNED[sweep.conditions.max_think_s].get(name) else "",
                    "Good turns/s, first seed": f"{tuning.first_goodput(baseline):.2f}",
                    "Every seed": f"{tuning.goodput(baseline):.2f}" if baseline in finalists else "",
                }
            )
    print_table(f"Tuning. {sweep.title}, as the mean of {loads[0]} and {loads[1]} agents", lines, text_columns=3)


@dataclass(frozen=True)
class Part:
    # By the name that --setting takes.
    sweeps: list[tuple[str, Sweep]]
    rows: Callable[[Findings, Sweep], list[Row]]
    print_tables: Callable[[Findings, list[Row]], None]

    def within(self, settings: Sequence[str]) -> "Part":
        return replace(self, sweeps=[(name, sweep) for name, sweep in self.sweeps if name in settings])


PARTS = {
    "overload": Part(list(OPEN_LOOPS.items()), overload_rows, print_overload),
    "light": Part(list(OPEN_LOOPS.items()), light_rows, print_light),
    "recovery": Part([("cut", OPEN_LOOPS["cut"]), ("cut", FEWER_WORKERS)], recovery_rows, print_recovery),
    "closed-loop": Part(list(CLOSED_LOOPS.items()), closed_loop_rows, print_closed_loop),
}


def print_ungated(found: Findings) -> None:
    lines = []
    for sweep, ungated in found.ungated.items():
        trials = [
            f"{load}: {mean_goodput(runs):.2f}, {mean_attainment(runs):.0%}" for load, runs in ungated.runs.items()
        ]
        lines.append(
            {
                "Setting": sweep.title,
                "Sessions an hour, or agents: good turns/s, share on target": ". ".join(trials),
                "Capacity": ungated.capacity,
                "Peak, good turns/s": goodput_in_words(ungated.peak),
                "At": ungated.peak_load,
                "Good turns' mean prompt there": f"{mean_good_prompt(ungated.peak):,.0f}",
            }
        )
    print_table("With no gate", lines, text_columns=2)


def waits_in_words(runs: list[Figures]) -> dict[str, object]:
    waits = [run.waits for run in runs]
    return {
        "Follow-ups' TTFT p99, s": worst((each.follow_up_ttft_s for each in waits), "p99"),
        "Admitted sessions' worst wait, s": worst((each.session_worst_wait_s for each in waits), "max"),
        "Newcomers": sum(each.newcomers for each in waits),
        "Waited": sum(each.newcomers_waited for each in waits),
        "Their median wait, s": worst((each.newcomer_wait_s for each in waits), "p50"),
        "Longest, s": worst((each.newcomer_wait_s for each in waits), "max"),
        "Gave up": sum(each.newcomers_gave_up for each in waits),
        "Overtaken": sum(each.newcomers_passed for each in waits),
    }


def worst(times_s: Iterable[Distribution | None], figure: str) -> str:
    worst_s = max((getattr(each, figure) for each in times_s if each), default=None)
    if worst_s is None:
        return ""
    return f"{worst_s:.1f}" if worst_s < 100 else f"{worst_s:,.0f}"


def mean_good_prompt(runs: list[Figures]) -> float | None:
    """Over the good turns of all seeds."""
    with_good_turns = [run for run in runs if run.good_prompt_tokens]
    if not with_good_turns:
        return None
    return fmean([run.good_prompt_tokens for run in with_good_turns], [run.goodput_rps for run in with_good_turns])


def goodput_in_words(runs: list[Figures]) -> str:
    return spread_in_words([run.goodput_rps for run in runs])


def spread_in_words(values: list[float]) -> str:
    mean = f"{fmean(values):.2f}"
    return f"{mean} ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else mean


def share(part: float | None, whole: float | None, places: int = 0) -> str:
    return f"{part / whole:.{places}%}" if part is not None and whole else ""


def print_table(title: str, lines: list[dict[str, object]], text_columns: int) -> None:
    headings = list(lines[0])
    print(f"\n### {title}\n")
    print("|", " | ".join(headings), "|")
    print("|" + "---|" * text_columns + "--:|" * (len(headings) - text_columns))
    for line in lines:
        print("|", " | ".join(map(str, line.values())), "|")
    print(flush=True)


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("agents", type=Path, help="the trace")
    parser.add_argument("parts", nargs="*", default=list(PARTS), help="defaults to all but tuning")
    parser.add_argument("--half", choices=HALVES, default="held-out", help="of the sessions; defaults to held-out")
    parser.add_argument(
        "--setting", action="append", choices=OPEN_LOOPS | CLOSED_LOOPS, help="may repeat; defaults to all"
    )
    parser.add_argument("--seeds", type=int, default=3, help="defaults to 3")
    parser.add_argument("--jobs", type=int, help="processes; defaults to all cores")
    parser.add_argument(
        "--cache",
        type=Path,
        help="a folder that keeps the runs without our gate; empty it when routing or the simulator changes",
    )
    parser.add_argument("--without-ours", action="store_true", help="leave out our gate's rows, as to fill --cache")
    arguments = parser.parse_args(words)
    for name in set(arguments.parts) - {*PARTS, "tuning"}:
        parser.error(f"there is no part {name}")
    if "tuning" in arguments.parts and arguments.half != "tuning":
        parser.error("tuning needs --half tuning")
    if arguments.seeds < 1 or (arguments.jobs is not None and arguments.jobs < 1):
        parser.error("--seeds and --jobs must be at least 1")
    return arguments


def main(words: list[str] | None = None) -> None:
    arguments = parse_arguments(words)
    settings = arguments.setting or [*OPEN_LOOPS, *CLOSED_LOOPS]
    parts = [part.within(settings) for name, part in PARTS.items() if name in arguments.parts]
    to_tune = [sweep for name, sweep in CLOSED_LOOPS.items() if name in settings and "tuning" in arguments.parts]
    sweeps = [*(sweep for part in parts for _, sweep in part.sweeps), *to_tune]
    if not sweeps:
        raise SystemExit("none of these parts has such a --setting")

    trace = HALVES[arguments.half](load_trace(arguments.agents))
    print(f"Simulated, on the {arguments.half} half with {arguments.seeds} seeds.")
    print("Goodput and shares are their mean, with the range in brackets. Times are the worst seed's. Counts are sums.")
    with results_for(trace, arguments.seeds, arguments.jobs, arguments.cache) as results:
        found = Findings(sweep_all(sweeps, results), results)
        print_ungated(found)
        for part in parts:
            rows = [row for _, sweep in part.sweeps for row in part.rows(found, sweep)]
            if arguments.without_ours:
                rows = [row for row in rows if row.experiment.gate is not Product.GATED]
            if rows:
                results.obtain(row.experiment for row in rows)
                part.print_tables(found, rows)
        for sweep in to_tune:
            tune_baselines(found, sweep)


if __name__ == "__main__":
    main()
