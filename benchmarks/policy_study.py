"""Sessions an hour that each policy sustains, in simulation: 8 H200 with Qwen3-Coder-30B-A3B.

python benchmarks/policy_study.py claude-code-all/ conversation_trace.jsonl [SETTING ...]

Every weight, ours and the baselines', was tuned on the first, third, fifth session and so on. This runs on the others.
"""

import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from warmturn.common.processes import process_pool
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import FleetSettings
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.routing.settings import Mechanism, RoutingSettings
from warmturn.runs.modelling import block_tokens_for, model_fleet
from warmturn.sim.capacity import LoadTest, Search
from warmturn.trace.load import load_trace
from warmturn.trace.reshape import keep_requests
from warmturn.worker.settings import ModelSettings

MODEL = ModelSettings(model_path="Qwen/Qwen3-Coder-30B-A3B-Instruct", hardware="h200")
GPUS, PRECISION = 8, 1.08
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
    turns: int = 12_000
    is_mooncake: bool = False


STICKY = "memory-weight=10"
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
    "hybrid, 1 P past 32,768": Entry(CENTRIC, "sticky", STICKY, 1, 32_768, guesses=(0.9, 0.35)),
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
        190,
        dict.fromkeys(("cost", "cost, 1 P past 32,768", *RIVALS, "least-ttft"), 3) | dict.fromkeys(OTHERS, 1),
        attainments=(0.9, 0.99),
        turns=16_000,
    ),
    "better-scheduler": Setting(
        190,
        dict.fromkeys(("cost", *RIVALS), 3),
        scheduler="--prefill-order shortest --max-step-tokens 2048",
        turns=16_000,
    ),
    "no-host": Setting(55, BOTH_LAYOUTS, host_tiers=0),
    "slow-link": Setting(175, BOTH_LAYOUTS, link_gb_per_s=3),
    "no-host-slow-link": Setting(55, BOTH_LAYOUTS, host_tiers=0, link_gb_per_s=3),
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
        turns=8000,
        is_mooncake=True,
    ),
    "ablations": Setting(190, dict.fromkeys(("cost", *ABLATIONS), 1), attainments=(0.9, 0.99), turns=8000),
}


def fleet_of(entry, setting, test):
    host = FleetSettings(
        prefill_workers=entry.prefill_workers,
        decode_workers=GPUS - entry.prefill_workers,
        extra_server_args=setting.scheduler,
    )
    limits = {"kvcache_direct_max_uncached_tokens": entry.threshold, "kvcache_seed_max_inflight_decode": -1}
    routing = RoutingSettings(policy=entry.policy, policy_weights=entry.weights, **limits if entry.threshold else {})

    def modelled(**options):
        model = replace(MODEL, engine=entry.engine, link_gb_per_s=setting.link_gb_per_s, **options)
        return model_fleet(
            Fleet(hosts=(host,), model=model, routing=routing), entry.mechanism, block_tokens_for(test.trace)
        )

    host_bytes = setting.host_tiers * modelled().workers[0].profile.cache_bytes
    fleet = modelled(host_cache_bytes=str(host_bytes) if host_bytes else None)
    specs = [replace(each.spec, drops=each.spec.drops and entry.drops) for each in fleet.workers]
    return replace(
        fleet, workers=tuple(replace(each, spec=spec) for each, spec in zip(fleet.workers, specs, strict=True))
    )


def capacities(tests, job):
    """At each attainment, and the mean latency at the first."""
    setting, name, seed = job
    entry, test = ENTRIES[name], tests[setting.is_mooncake]
    search = Search(test, fleet_of(entry, setting, test), setting.turns, seed)
    found = [
        search.capacity(attainment, share * setting.guess, PRECISION if share > 0.3 else 1.25, setting.guess / 20)
        for attainment, share in zip(setting.attainments, entry.guesses, strict=False)
    ]
    passed, _ = search.bracket(setting.attainments[0])
    return *found, passed.mean_latency_s if passed else float("nan")


def held_out_half(trace):
    return keep_requests(trace, {each.request_id for family in trace.families()[1::2] for each in family})


def main(agents_path, mooncake_path, *chosen):
    held_out = held_out_half(load_trace(Path(agents_path)))
    tests = [LoadTest(trace, LoadSettings(), TargetSettings()) for trace in (held_out, load_trace(Path(mooncake_path)))]
    with process_pool(capacities, tests, None) as map_jobs:
        for title in chosen or SETTINGS:
            setting, ours = SETTINGS[title], None
            print(f"\n{title}, simulated: sessions an hour at {setting.attainments}, by seed, and cost's over them")
            results = map_jobs(
                (setting, name, seed) for name, seeds in setting.entries.items() for seed in range(seeds)
            )
            for name, seeds in setting.entries.items():
                *columns, latencies_s = zip(*(next(results) for _ in range(seeds)), strict=True)
                ours = ours or columns
                cells = [
                    f"{statistics.mean(own):7.0f} {list(map(round, own))} {sum(best[:seeds]) / (sum(own) or 1):.2f}"
                    for own, best in zip(columns, ours, strict=True)
                ]
                print(
                    f"{name:32}",
                    *(each.ljust(30) for each in cells),
                    f"mean latency {statistics.mean(latencies_s):.1f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
