"""What a disk tier gains, in simulation: 8 H200 with Qwen3-Coder-30B-A3B, as vLLM with our plug-in.

python benchmarks/disk_tier.py claude-code-all/

The sessions, the host tier of 4 times the device's cache and the rule for a sustained rate are policy_study.py's.
Pauses are as recorded. As there, the gate is off: it would hold the fleet with no disk tier below what that can serve.
It fails if the target is missed.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from policy_study import GPUS, MODEL, SETTINGS, SHORT_RUN_TURNS, load_test, print_row

from warmturn.common.processes import process_pool
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.modelling.fleet_model import block_tokens_for, model_fleet
from warmturn.routing.config import Mechanism
from warmturn.routing.settings import RoutingSettings
from warmturn.sim.search import carry_out, hold_for_a_day, sustained, working_day

STUDY = SETTINGS["study"]
ATTAINMENT = 0.9
TARGET_GAIN = 1.2
PLUGIN = EngineSettings(kv_plugin=True)
WITH_DISK = replace(PLUGIN, disk_cache_bytes="4TB", disk_gb_per_s=6)


def fleet_of(engine, test, has_gate):
    routing = RoutingSettings() if has_gate else RoutingSettings(gate=False)

    def modelled(**options):
        model = replace(MODEL, engine="vllm", **options)
        fleet = Fleet(hosts=(FleetSettings(direct_workers=GPUS),), model=model, engine=engine, routing=routing)
        return model_fleet(fleet, Mechanism.KVCACHE_CENTRIC, block_tokens_for(test.trace))

    return modelled(host_cache_bytes=str(STUDY.host_tiers * modelled().workers[0].profile.cache_bytes))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("agents", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--guess", type=float, nargs=2, default=(118, 156), help="the first rates: without, and with")
    parser.add_argument("--gate", action="store_true", help="turn it on, as `plan` has it")
    parser.add_argument("--jobs", type=int, help="processes; defaults to all cores")
    parser.set_defaults(max_think_s=None)
    arguments = parser.parse_args()
    test = load_test(arguments, STUDY)
    day = working_day(test, SHORT_RUN_TURNS)
    print("Simulated. Under each row are its trials: the rate, the share on target, the mean latency")
    with process_pool(carry_out, test, arguments.jobs) as map_jobs:

        def capacity(name, engine, guess):
            fleet = fleet_of(engine, test, arguments.gate)
            findings = hold_for_a_day(fleet, day, range(arguments.seeds), ATTAINMENT, guess, map_jobs)
            print_row(name, ATTAINMENT, findings)
            return sustained(findings).sessions_per_hour

        without = capacity("No disk tier", PLUGIN, arguments.guess[0])
        gain = capacity("4 TB at 6 GB/s for each worker", WITH_DISK, arguments.guess[1]) / without
    print(f"The disk tier gives {gain:.2f} times the capacity (target: {TARGET_GAIN})")
    return int(gain < TARGET_GAIN)


if __name__ == "__main__":
    sys.exit(main())
