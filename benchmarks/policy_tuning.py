"""Tunes the baselines' weights for policy_study.py, in simulation, on the sessions that the study leaves out.

python benchmarks/policy_tuning.py claude-code-all/ [--row NAME] ...

Every combination of a policy's weights gets a search for the rate at which 90% of turns are on target. Trials are
short, and pauses are cut to 300 s, so the rates serve only to rank the combinations.
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path

from policy_study import CONTEXT_TOKENS, ENTRIES, SETTINGS, fleet_of, tuning_half

from warmturn.common.processes import process_pool
from warmturn.measure.context import leave_out_too_long
from warmturn.measure.settings import LIVE_MAX_THINK_S, LoadSettings, TargetSettings
from warmturn.sim.capacity import LoadTest, TrialLength
from warmturn.sim.search import DAY_PRECISION, SearchJob, carry_out
from warmturn.trace.load import load_trace

# For rows of the study. Each grid includes the policy's published defaults.
GRIDS = {
    "sticky": {"memory-weight": (0, 3, 10, 30, 100)},
    "cache-aware": {"least-match": (0.3, 0.6), "load-gap": (4, 16, 64)},
    "dynamo-kv": {"prefill-scale": (1, 10, 100), "host-credit": (0.75, 1)},
    "least-ttft, pulling seldom": {"pull-weight": (1, 10, 30, 100)},
}
ATTAINMENT = 0.9
FIRST_RATE = 120


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--row", action="append", choices=GRIDS, help="may repeat; defaults to all")
    parser.add_argument("--turns", type=int, default=8000, help="in each trial")
    parser.add_argument("--jobs", type=int, help="processes; defaults to all cores")
    return parser.parse_args()


def combinations_of(grid):
    """Each as --policy-weights takes it."""
    choices = [[f"{name}={value}" for value in values] for name, values in grid.items()]
    return [",".join(combination) for combination in product(*choices)]


def search_job(entry, test, turns):
    return SearchJob(
        fleet=fleet_of(entry, SETTINGS["study"], test),
        length=TrialLength(turns),
        seed=0,
        attainment=ATTAINMENT,
        guess=FIRST_RATE,
        precision=DAY_PRECISION,
        least=FIRST_RATE / 20,
    )


def main():
    options = parse_options()
    load = LoadSettings(leave_out_too_long=True, max_think_s=LIVE_MAX_THINK_S)
    trace = leave_out_too_long(tuning_half(load_trace(options.trace)), load, CONTEXT_TOKENS)
    test = LoadTest(trace, load, TargetSettings())
    with process_pool(carry_out, test, options.jobs) as map_jobs:
        for row in options.row or GRIDS:
            entry = ENTRIES[row]
            combinations = combinations_of(GRIDS[row])
            jobs = [search_job(replace(entry, weights=weights), test, options.turns) for weights in combinations]
            rates = [finding.sessions_per_hour for finding in map_jobs(jobs)]
            print(f"{row}, simulated. The study uses {entry.weights or 'the defaults'}")
            for rate, weights in sorted(zip(rates, combinations, strict=True), reverse=True):
                print(f"{rate:8g} sessions an hour  {weights}", flush=True)


if __name__ == "__main__":
    main()
