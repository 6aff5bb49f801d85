"""How long `warmturn benchmark-live` takes with no flag, and whether its finding holds from run to run.

python benchmarks/demo_runs.py [--runs 5]

A gap is how much less time the fastest layout's mean turn took than another's, beside the noise that it must exceed.
"""

import argparse
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

from warmturn.measure.comparison import warm_share
from warmturn.measure.noise import latency_gap
from warmturn.measure.stored import load_run
from warmturn.report.finding import fastest_first

NO_WINNER = "no clear winner"


def run_demo(output):
    """Returns its seconds, and its layouts' runs."""
    command = [sys.executable, "-m", "warmturn", "benchmark-live", "--output-root", output]
    started_s = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - started_s
    if done.returncode:
        raise SystemExit(done.stderr)
    page = Path(done.stdout.rpartition("Report: ")[2].strip())
    return seconds, fastest_first([load_run(path) for path in page.parent.glob("*/metrics.jsonl")])


def mean_s(run):
    return run.summary.latency_from_schedule_s.mean


def print_run(number, seconds, runs):
    """Returns its winner."""
    fastest, *others = runs
    gaps = [latency_gap(fastest, other) for other in others]
    winner = fastest.summary.label if all(gap.is_clear for gap in gaps) else NO_WINNER
    best_attainment = max(run.summary.attainment for run in runs)
    print(f"Run {number}: {seconds:.0f} s, at best {best_attainment:.0%} on target, {winner}")
    for other, gap in zip(others, gaps, strict=True):
        shares = f"{gap.size / mean_s(other):4.0%} ± {gap.noise / mean_s(other):.0%}"
        verdict = "clear" if gap.is_clear else "within noise"
        print(f"  {fastest.summary.label} against {other.summary.label:18} {shares}, {verdict}", flush=True)
    return winner


def spread(values, spec):
    return f"{median(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"


def print_layouts(repeats):
    by_label = defaultdict(list)
    for runs in repeats:
        for run in runs:
            by_label[run.summary.label].append(run)
    print("\nMedians and ranges:")
    for label, runs in by_label.items():
        turn_ms = spread([1000 * mean_s(run) for run in runs], ".0f")
        on_target = spread([run.summary.attainment for run in runs], ".0%")
        warm = spread(list(map(warm_share, runs)), ".0%")
        moves = spread([run.summary.routes.get("move", 0) for run in runs], ".0f")
        print(f"  {label:18} mean turn {turn_ms} ms, on target {on_target}, warm {warm}, moves {moves}")


def print_clear_gaps(repeats):
    counts = Counter()
    for runs in repeats:
        for index, faster in enumerate(runs):
            for slower in runs[index + 1 :]:
                counts[faster.summary.label, slower.summary.label] += latency_gap(faster, slower).is_clear
    print("\nRuns in which a gap was beyond the noise:")
    for (faster, slower), count in counts.most_common():
        print(f"  {faster} against {slower}: {count} of {len(repeats)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("outputs/demo-runs"), help="A folder for the runs.")
    options = parser.parse_args()
    repeats = []
    winners = Counter()
    for number in range(1, options.runs + 1):
        seconds, runs = run_demo(options.output)
        repeats.append(runs)
        winners[print_run(number, seconds, runs)] += 1
    print_layouts(repeats)
    print_clear_gaps(repeats)
    print("\nWinners:", ", ".join(f"{winner} in {count}" for winner, count in winners.most_common()))


if __name__ == "__main__":
    main()
