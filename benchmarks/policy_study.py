"""Sessions an hour that each policy sustains, in simulation: 8 H200 with Qwen3-Coder-30B-A3B.

python benchmarks/policy_study.py claude-code-all/ conversation_trace.jsonl [SETTING ...] [--row NAME] ...

A rate is sustained by `plan`'s rule: it holds for a working day on every seed. Pauses are as recorded unless
--max-think-s is given. Turns that are longer than the model's context are left out, for every row alike.
Every weight, ours and the baselines', was tuned on the first, third, fifth session and so on. This runs on the others.
policy_tuning.py repeats that for the baselines.
The gate is off, since this compares routing policies. overload.py measures the gate.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

from warmturn.common.processes import process_pool
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import FleetSettings
from warmturn.measure.context import leave_out_too_long
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.modelling.fleet_model import block_tokens_for, model_fleet
from warmturn.routing.config import Mechanism
from warmturn.routing.settings import RoutingSettings
from warmturn.sim.capacity import LoadTest
from warmturn.sim.search import carry_out, hold_for_a_day, sustained, working_day
from warmturn.trace.load import load_trace
from warmturn.trace.reshape import keep_requests
from warmturn.worker.settings import ModelSettings

MODEL = ModelSettings(model_path="Qwen/Qwen3-Coder-30B-A3B-Instruct", hardware="h200")
GPUS = 8
CONTEXT_TOKENS = 262_144
# As `plan` confirms with.
SHORT_RUN_TURNS = 12_000
COLO, CENTRIC, SPLIT = Mechanism.PD_COLO, Mechanism.KVCACHE_CENTRIC, Mechanism.PD_DISAGGREGATION


@dataclass(frozen=True)
class Entry:
    mechanism: Mechanism
    policy: str
    weights: str | None = None
    prefill_workers: int = 0
    threshold: int | None = None
    # Stock vLLM's prefill workers cannot read from the decode workers.
    engine: str = "builtin"
    drops: bool = True
    # Where its search starts, as shares of the setting's guess, at 90% and at 99%.
    guesses: tuple[float, float] = (0.85, 0.4)


@dataclass(frozen=True)
class Setting:
    guess: float
    # Entries by name, each with its count of seeds.
    entries: dict[str, int]
    host_tiers: int = 4
    link_gb_per_s: float = 25
    scheduler: str = ""
    attainments: tuple[float, ...] = (0.9,)
    is_mooncake: bool = False


STICKY = "memory-weight=30"
ENTRIES = {
    "cost": Entry(CENTRIC, "cost", guesses=(1, 0.8)),
    "cost, 1 P past 32,768": Entry(CENTRIC, "cost", None, 1, 32_768, guesses=(1, 0.6)),
    "cost, 2 P priced": Entry(CENTRIC, "cost", None, 2, guesses=(1, 0.6)),
    "cost, 2 P past 32,768": Entry(CENTRIC, "cost", None, 2, 32_768, guesses=(1, 0.6)),
    "sticky": Entry(COLO, "sticky", STICKY, guesses=(0.85, 0.15)),
    "cache-aware": Entry(COLO, "cache-aware", guesses=(0.8, 0.15)),
    "lmetric": Entry(COLO, "lmetric", guesses=(0.65, 0.15)),
    "dynamo-kv": Entry(COLO, "dynamo-kv", "prefill-scale=100,host-credit=1", guesses=(0.75, 0.15)),
    "least-ttft": Entry(CENTRIC, "least-ttft", guesses=(0.75, 0.55)),
    "least-ttft, pulling seldom": Entry(CENTRIC, "least-ttft", "pull-weight=30", guesses=(0.88, 0.3)),
    "hybrid, 1 P past 32,768": Entry(CENTRIC, "sticky", STICKY, 1, 32_768, guesses=(0.7, 0.35)),
    "hybrid, 2 P past 8,192": Entry(CENTRIC, "sticky", STICKY, 2, 8192, guesses=(0.75, 0.35)),
    "hybrid, 2 P past 32,768": Entry(CENTRIC, "sticky", STICKY, 2, 32_768, guesses=(1, 0.35)),
    "static PD, 4 P": Entry(SPLIT, "sticky", STICKY, 4, engine="vllm", guesses=(0.43, 0.1)),
    "static PD, 3 P that read D": Entry(SPLIT, "lmetric", None, 3, guesses=(0.65, 0.3)),
    "static PD, 5 P": Entry(SPLIT, "lmetric", None, 5),
    "lmetric with our pull and drop": Entry(CENTRIC, "lmetric", guesses=(0.95, 0.75)),
    "cost without drop": Entry(CENTRIC, "cost", drops=False),
    "lmetric with pull": Entry(CENTRIC, "lmetric", drops=False, guesses=(0.75, 0.55)),
    "cost without pull": Entry(COLO, "cost", guesses=(0.82, 0.15)),
    "kv-aware": Entry(COLO, "kv-aware", guesses=(0.65, 0.15)),
    "cost without queue": Entry(CENTRIC, "cost", "queue=0", guesses=(0.95, 0.3)),
    "cost without stall": Entry(CENTRIC, "cost", "stall=0", guesses=(1, 0.65)),
    "cost without memory terms": Entry(CENTRIC, "cost", "balance=0,pressure=0", guesses=(0.85, 0.65)),
    "cost without overflow": Entry(CENTRIC, "cost", "overflow=0", guesses=(1, 0.7)),
}
RIVALS = ("sticky", "least-ttft, pulling seldom", "hybrid, 1 P past 32,768")
OTHERS = (
    "cache-aware",
    "lmetric",
    "dynamo-kv",
    "hybrid, 2 P past 8,192",
    "static PD, 4 P",
    "static PD, 3 P that read D",
)
ABLATIONS = [name for name in ENTRIES if " with" in name or name == "kv-aware"]
BOTH_LAYOUTS = dict.fromkeys(("cost", "cost, 1 P past 32,768", *RIVALS), 1)
SETTINGS = {
    "study": Setting(
        120,
        dict.fromkeys(("cost", "cost, 1 P past 32,768", *RIVALS, "least-ttft"), 3) | dict.fromkeys(OTHERS, 1),
        attainments=(0.9, 0.99),
    ),
    "better-scheduler": Setting(
        120,
        dict.fromkeys(("cost", *RIVALS), 3),
        scheduler="--prefill-order shortest --max-step-tokens 2048",
    ),
    "no-host": Setting(45, BOTH_LAYOUTS, host_tiers=0),
    "slow-link": Setting(120, BOTH_LAYOUTS, link_gb_per_s=3),
    "no-host-slow-link": Setting(45, BOTH_LAYOUTS, host_tiers=0, link_gb_per_s=3),
    "mooncake": Setting(
        21_000,
        dict.fromkeys(
            (
                "cost",
                "cost, 2 P priced",
                "lmetric",
                "cost, 2 P past 32,768",
                "least-ttft",
                "hybrid, 2 P past 32,768",
                "static PD, 5 P",
            ),
            1,
        ),
        host_tiers=0,
        is_mooncake=True,
    ),
    "ablations": Setting(120, dict.fromkeys(("cost", *ABLATIONS), 1), attainments=(0.9, 0.99)),
}


def fleet_of(entry, setting, test):
    host = FleetSettings(
        prefill_workers=entry.prefill_workers,
        decode_workers=GPUS - entry.prefill_workers,
        extra_server_args=setting.scheduler,
    )
    routing = RoutingSettings(policy=entry.policy, policy_weights=entry.weights, gate=False)
    if entry.threshold:
        routing = replace(
            routing, kvcache_direct_max_uncached_tokens=entry.threshold, kvcache_seed_max_inflight_decode=-1
        )

    def modelled(**options):
        model = replace(MODEL, engine=entry.engine, link_gb_per_s=setting.link_gb_per_s, **options)
        return model_fleet(
            Fleet(hosts=(host,), model=model, routing=routing), entry.mechanism, block_tokens_for(test.trace)
        )

    host_bytes = setting.host_tiers * modelled().workers[0].profile.cache_bytes
    fleet = modelled(host_cache_bytes=str(host_bytes) if host_bytes else None)
    if entry.drops:
        return fleet
    specs = [replace(each.spec, capabilities=replace(each.spec.capabilities, drops=False)) for each in fleet.workers]
    return replace(
        fleet, workers=tuple(replace(each, spec=spec) for each, spec in zip(fleet.workers, specs, strict=True))
    )


def tuning_half(trace):
    return only_families(trace, trace.families()[::2])


def held_out_half(trace):
    return only_families(trace, trace.families()[1::2])


def only_families(trace, families):
    return keep_requests(trace, {each.request_id for family in families for each in family})


def load_test(arguments, setting):
    if setting.is_mooncake:
        trace = load_trace(arguments.mooncake)
        load = LoadSettings(leave_out_too_long=True)
    else:
        trace = held_out_half(load_trace(arguments.agents))
        load = LoadSettings(leave_out_too_long=True, max_think_s=arguments.max_think_s)
    fitting = leave_out_too_long(trace, load, CONTEXT_TOKENS)
    pauses = "as recorded" if load.max_think_s is None else f"cut to {load.max_think_s:g} s"
    left_out = len(trace.requests) - len(fitting.requests)
    print(f"Pauses {pauses}; {left_out} of {len(trace.requests)} turns left out as too long", flush=True)
    return LoadTest(fitting, load, TargetSettings())


def print_row(name, attainment, findings):
    worst = sustained(findings)
    latency = f", at a mean latency of {worst.passed.mean_latency_s:.1f} s" if worst.passed else ""
    print(f"{name}, at {attainment:.0%}: {worst.sessions_per_hour:g} sessions an hour{latency}")
    for seed, finding in enumerate(findings):
        print(f"  seed {seed}:", "; ".join(map(in_words, finding.trials)), flush=True)


def in_words(trial):
    words = f"{trial.sessions_per_hour:g}: {trial.attainment:.1%}, {trial.mean_latency_s:.1f} s"
    return words if trial.collapsed_at_s is None else f"{words}, collapsed after {trial.collapsed_at_s / 3600:.1f} h"


def study(arguments, setting):
    test = load_test(arguments, setting)
    day = working_day(test, SHORT_RUN_TURNS)
    with process_pool(carry_out, test, arguments.jobs) as map_jobs:
        for name in arguments.row or setting.entries:
            entry = ENTRIES[name]
            fleet = fleet_of(entry, setting, test)
            seeds = range(arguments.seeds or setting.entries.get(name, 1))
            for attainment in [arguments.attainment] if arguments.attainment else setting.attainments:
                guess = arguments.guess or setting.guess * entry.guesses[attainment > 0.95]
                print_row(name, attainment, hold_for_a_day(fleet, day, seeds, attainment, guess, map_jobs))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("agents", type=Path)
    parser.add_argument("mooncake", type=Path)
    parser.add_argument("settings", nargs="*", help=f"of {', '.join(SETTINGS)}; defaults to all")
    parser.add_argument("--row", action="append", choices=ENTRIES, help="may repeat; defaults to the setting's")
    parser.add_argument("--max-think-s", type=float, help="cut longer pauses to this")
    parser.add_argument("--attainment", type=float, help="defaults to the setting's")
    parser.add_argument("--seeds", type=int, help="defaults to the row's")
    parser.add_argument("--guess", type=float, help="the sessions an hour to try first")
    parser.add_argument("--jobs", type=int, help="processes; defaults to all cores")
    arguments = parser.parse_args()
    for title in set(arguments.settings) - set(SETTINGS):
        parser.error(f"there is no setting {title}")
    for title in arguments.settings or SETTINGS:
        print(f"\n{title}, simulated. Under each row are its trials: the rate, the share on target, the mean latency")
        study(arguments, SETTINGS[title])


if __name__ == "__main__":
    main()
