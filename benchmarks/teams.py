"""A team within its share, alone and beside one that floods the fleet. Simulated, on overload.py's fleet.

python benchmarks/teams.py claude-code-all/ [--half tuning] [--seeds N]

The two teams have equal shares. The quiet one sends 40% of the fleet's capacity, and the other 300%.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from overload import HALVES, OPEN_LOOPS, print_table
from overload_runs import (
    BURST_PREFIX,
    Experiment,
    OverloadJob,
    Product,
    fleet_for,
    load_for,
    with_newcomers,
)

from warmturn.jobs.simulated.simulate import FleetModelRun
from warmturn.measure.settings import TargetSettings
from warmturn.measure.summary import is_good
from warmturn.measure.workload import prepare_workload
from warmturn.routing.gate import Gate, Patience
from warmturn.routing.teams import Team
from warmturn.trace.load import load_trace

SWEEP = OPEN_LOOPS["cut"]
QUIET_RATE = 0.4 * SWEEP.first_load
FLOOD_RATE = 3 * SWEEP.first_load
# Its sessions must not be those of any seed's quiet team.
FLOOD_SEED_OFFSET = 1000
# Whether there is a flood, and the gate.
ROWS = {"Alone": (False, "teams"), "Flooded, with teams": (True, "teams"), "Flooded, with one key": (True, "one key")}


class GateWithTeams(Gate):
    """It knows a team by its sessions' names, as the gateway does by keys."""

    def arrive(self, turn, now_s, parent_session=None, patience=Patience.WAITS):
        is_flood = turn.conversation.session.name.startswith(BURST_PREFIX)
        return super().arrive(turn, now_s, parent_session, patience, Team("flood" if is_flood else "quiet"))


def records_of(trace, seed, is_flooded, gate):
    job = OverloadJob(Experiment(SWEEP.conditions, QUIET_RATE, Product.GATED), seed)
    fleet = fleet_for(trace, job.experiment)
    if gate == "teams":
        fleet = replace(fleet, new_gate=GateWithTeams)
    load = load_for(trace, job, fleet)
    workload = prepare_workload(trace, load, fleet.context_tokens)
    if is_flooded:
        end_s = workload.pacing.end_s
        flood = replace(load, session_rate=FLOOD_RATE, warm_up_s=0.0, steady_s=end_s, seed=seed + FLOOD_SEED_OFFSET)
        workload = with_newcomers(workload, prepare_workload(trace, flood, fleet.context_tokens).trace, 0.0, end_s)
    return FleetModelRun(trace, fleet, load, TargetSettings(), label="teams", workload=workload).run().records


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("agents", type=Path, help="the trace")
    parser.add_argument("--half", choices=HALVES, default="held-out")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    trace = HALVES[arguments.half](load_trace(arguments.agents))
    lines = []
    for name, (is_flooded, gate) in ROWS.items():
        records = [each for seed in range(arguments.seeds) for each in records_of(trace, seed, is_flooded, gate)]
        quiet = [each for each in records if not each.session_id.startswith(BURST_PREFIX)]
        flood = [each for each in records if each.session_id.startswith(BURST_PREFIX)]
        lines.append(
            {
                "The quiet team": name,
                "Its turns": len(quiet),
                "On target": f"{fmean(is_good(each, TargetSettings()) for each in quiet):.1%}",
                "Its newcomers that waited": sum(each.has_waited for each in quiet if each.is_newcomer),
                "The other's good turns": sum(is_good(each, TargetSettings()) for each in flood),
            }
        )
    print_table("Target: with teams, 95% of the share on target that it has alone", lines, text_columns=1)


if __name__ == "__main__":
    main()
