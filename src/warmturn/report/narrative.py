"""What was run, and what the figures cannot show, in sentences."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from warmturn.measure.records import Summary
from warmturn.measure.summary import SIMULATED_ENGINE
from warmturn.report.section import format_seconds

TIMED_CAVEAT = "Timed workers compute nothing: every time and every byte here comes from an analytic model."

VIRTUAL_CAVEAT = "Simulated: the router and the scheduler are the real ones, and every time comes from a cost model."

_NOTABLE_SLIP_S = 1.0
# Only some mechanisms have these, so the other runs do not disagree by lacking them.
_FACTS_OF_SOME_RUNS = ("Prefill worker", "Transfers")


def title(summaries: Sequence[Summary]) -> str:
    if all(map(_is_virtual, summaries)):
        kind = "Simulation"
    elif any(summary.simulated for summary in summaries):
        kind = "Timed workers, simulated speeds"
    else:
        kind = "Live run"
    models = dict.fromkeys(summary.settings["model"] for summary in summaries)
    return f"{kind}: {', '.join(models)}"


def _is_virtual(summary: Summary) -> bool:
    return any(worker.profile and worker.profile.engine == SIMULATED_ENGINE for worker in summary.workers)


def facts(summaries: Sequence[Summary]) -> dict[str, str]:
    """States a fact once where the runs agree on it, and for each run where they do not."""
    by_name: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for summary in summaries:
        for name, fact in _facts_of(summary).items():
            by_name[name][summary.label] = fact
    merged = {}
    for name, by_label in by_name.items():
        holds_for_all = len(by_label) == len(summaries) or name in _FACTS_OF_SOME_RUNS
        if holds_for_all and len(set(by_label.values())) == 1:
            merged[name] = next(iter(by_label.values()))
        else:
            merged |= _facts_by_run(name, by_label, len(summaries))
    return merged


def _facts_by_run(name: str, by_label: dict[str, str], run_count: int) -> dict[str, str]:
    """What most runs agree on is stated last, and once."""
    ((usual, usual_count),) = Counter(by_label.values()).most_common(1)
    if len(by_label) < run_count or 2 * usual_count <= run_count:
        return {f"{name}, {label}": fact for label, fact in by_label.items()}
    unusual = {f"{name}, {label}": fact for label, fact in by_label.items() if fact != usual}
    return unusual | {f"{name}, the others": usual}


def shared_facts(summaries: Sequence[Summary]) -> dict[str, str]:
    first, *others = map(_facts_of, summaries)
    return {name: fact for name, fact in first.items() if all(other.get(name) == fact for other in others)}


def _facts_of(summary: Summary) -> dict[str, str]:
    settings = summary.settings
    pace = "unpaced"
    if settings["time_scale"]:
        pace = f"time scale {settings['time_scale']:g}, {settings['timing']} timing"
    source = settings["trace"] or "generated agent trace"
    stated = {
        "Workload": f"{source}: {summary.sessions} sessions, {summary.turns} turns",
        "Scales": f"length scale {settings['length_scale']:g}, {pace}, seed {settings['seed']}",
    }
    if settings["time_scale"] and settings["timing"] == "think":
        stated["Pauses"] = _describe_pauses(summary)
    if summary.left_out or settings.get("leave_out_too_long"):
        stated["Left out"] = f"{summary.left_out} of the trace's turns, as longer than the context"
    if habits := settings.get("habit"):
        stated["Habits"] = ", ".join(sorted(set(habits)))

    if settings.get("session_rate"):
        stated["Load"] = f"{settings['session_rate']:g} sessions an hour"
    if settings.get("agents"):
        stated["Load"] = f"a closed loop of {settings['agents']} agents"
    stated |= _facts_of_servers(summary)
    if policy := settings.get("policy"):
        stated["Policy"] = str(policy)
    if (threshold := settings.get("kvcache_direct_max_uncached_tokens")) is not None:
        stated["Prefill worker"] = f"skipped under kvcache-centric by turns with up to {threshold} uncached tokens"
    if summary.transports:
        stated["Transfers"] = ", ".join(summary.transports)
    stated["A good turn"] = (
        f"TTFT within {settings['slo_ttft_s']:g} s{_describe_allowance(summary)}, "
        f"TPOT within {settings['slo_tpot_ms']:g} ms"
    )
    if rule := settings.get("targets_rule"):
        stated["Those targets"] = str(rule)
    return stated


def _facts_of_servers(summary: Summary) -> dict[str, str]:
    if _is_virtual(summary):
        return {"Workers": _describe_virtual_workers(summary), "Costs": str(summary.settings.get("cost_origin"))}
    if described := [(worker.name, worker.profile) for worker in summary.workers if worker.profile]:
        places = ", ".join(f"{name} on {profile.placement}" for name, profile in described)
        _, first = described[0]
        weights = ", random weights" if first.random_weights else ""
        return {"Workers": f"{places} ({first.hardware}; {first.dtype}{weights})"}
    engines = [f"{name} {summary.versions[name]}" for name in ("vllm", "sglang") if name in summary.versions]
    if summary.workers:
        names = ", ".join(worker.name for worker in summary.workers)
        return {"Workers": names + "".join(f" ({engine})" for engine in engines)}
    if url := summary.settings.get("router_url"):
        return {"Server": f"{engines[0]} at {url}" if engines else str(url)}
    return {}


def _describe_pauses(summary: Summary) -> str:
    limit_s = summary.settings.get("max_think_s")
    if limit_s is None or summary.pauses_cut == 0:
        return "as recorded"
    if summary.pauses_cut is None:
        return f"any over {limit_s:g} s were cut to that"
    return f"{summary.pauses_cut} cut to {limit_s:g} s"


def _describe_allowance(summary: Summary) -> str:
    factor = summary.settings["slo_ttft_prefill_factor"]
    if not factor:
        return ""
    allowance = f" + {factor:g} x its estimated ideal prefill"
    if basis := summary.settings.get("ideal_prefill_of"):
        return f"{allowance} ({basis})"
    # A run that names no basis took its workers' own, and had none if they did not give one.
    return allowance if any(worker.profile for worker in summary.workers) else ""


def _describe_virtual_workers(summary: Summary) -> str:
    kinds = Counter[str]()
    for worker in summary.workers:
        if profile := worker.profile:
            kind = f"{worker.role} on {profile.hardware}, with {profile.capacity_tokens:,} tokens"
            if profile.host_capacity_tokens:
                kind += f" and {profile.host_capacity_tokens:,} on the host"
            kinds[kind] += 1
    return "; ".join(f"{count} {kind}" for kind, count in kinds.items())


def origin_caveats(summaries: Sequence[Summary]) -> list[str]:
    """Returns the caveats about the workers and the workload, and none about how a run went."""
    found = []
    if any(summary.simulated for summary in summaries):
        found.append(VIRTUAL_CAVEAT if all(map(_is_virtual, summaries)) else TIMED_CAVEAT)
    # Timed workers compute nothing, so they never wait for a device.
    placed = [
        (worker.url, worker.profile.placement)
        for worker in summaries[0].workers
        if worker.profile and worker.profile.engine != "timed"
    ]
    if shared := shared_devices(placed):
        found.append(
            f"Workers share {', '.join(shared)} and take turns on it. That shows correctness and transfer "
            "speed, but not the isolation that a separate prefill worker buys."
        )
    if summaries[0].settings["length_scale"] < 1:
        found.append(
            "Lengths are scaled down, which shrinks attention's share of the work. Rankings may differ at full size."
        )
    # Only the demo times its workers.
    if summaries[0].unloaded:
        found.append(
            "These two workers have room for every session, so a move can only save a wait. Where caches are full it "
            "also saves evictions. `warmturn sweep` simulates that for a whole fleet."
        )
    return found


def shared_devices(workers: Iterable[tuple[str, str]]) -> list[str]:
    """Takes each worker's URL and placement. Every host has its own `cuda:0`."""
    counts = Counter((url.rpartition(":")[0], placement) for url, placement in workers)
    return list(dict.fromkeys(placement for (_, placement), count in counts.items() if count > 1))


def caveats(summaries: Sequence[Summary]) -> list[str]:
    found = origin_caveats(summaries)
    found += dict.fromkeys(_cut_pauses(summary) for summary in summaries if summary.pauses_cut)
    for summary in summaries:
        found += _doubts_about_the_client(summary)
        found += _turns_not_served(summary)
        found += _troubles(summary)
        if len(summaries) > 1 and not summary.can_be_ranked:
            found.append(f"{summary.label} is not ranked, since it is not known to have served every request in full.")
    return found


def _troubles(summary: Summary) -> list[str]:
    label = summary.label
    found = []
    if summary.sessions_left_out:
        found.append(
            f"{label}: {summary.sessions_left_out} sessions that were under way at the start were refused, and "
            "left out: they would never have begun. They count for nothing, so the load was lighter than asked."
        )
    if summary.side_calls_failed:
        found.append(
            f"{label}: {summary.side_calls_failed} of {summary.side_calls} side calls failed or were cut short, "
            "which made the load lighter."
        )
    if summary.failed_pulls:
        found.append(f"{label}: {summary.failed_pulls} pulls failed, and their tokens were computed again.")
    if summary.preemptions:
        found.append(f"{label}: memory ran short, and requests were preempted {summary.preemptions} times.")
    if summary.sustained is False and not summary.turns_not_served and not summary.sessions_left_out:
        limit_s = summary.settings["max_mean_latency_s"]
        found.append(f"{label} did not sustain this load: its mean latency is above {limit_s:g} s.")
    return found


def _cut_pauses(summary: Summary) -> str:
    return (
        f"Pauses: {_describe_pauses(summary)}, so caches had less time to go cold than in the trace. "
        "A higher --max-think-s keeps them whole."
    )


def _turns_not_served(summary: Summary) -> list[str]:
    """Returns a sentence for each way in which turns were not served. All of them count as missed."""
    given_up = summary.waits.newcomers_gave_up + summary.waits.follow_ups_gave_up if summary.waits else 0
    counts = {
        "failed. Times cover only the others.": summary.failed - given_up,
        "were refused until their clients gave up. TTFT and latency cover only the others.": given_up,
        "were never sent, since their sessions had been given up. They count as missed.": summary.abandoned,
        "were cut short: the server wrote fewer tokens than asked, or truncated the prompt.": summary.cut_short,
        "were longer than the context. They were skipped, and count as missed. "
        "--leave-out-too-long takes them out beforehand.": summary.skipped,
        "were never sent or never finished, and count as missed.": summary.unfinished,
        "were put past the end of the run by late answers, and count as missed.": summary.pushed_out,
    }
    return [
        f"{summary.label}: {count} of {summary.turns} turns {outcome}" for outcome, count in counts.items() if count
    ]


def _doubts_about_the_client(summary: Summary) -> list[str]:
    tokens = summary.tokens
    found = []
    if summary.partial:
        found.append("the run was stopped before its end.")
    if summary.client_fell_behind and summary.lateness_s:
        limit = ", or --concurrency-limit held them back" if summary.settings.get("concurrency_limit") else ""
        found.append(
            f"the client fell behind, by {format_seconds(summary.lateness_s.p99)} at p99. It could not send requests "
            f"on time{limit}. Latency from the schedule counts that wait."
        )
    if summary.lengths_drifted:
        found.append(
            f"lengths drifted from the trace's, so this is not its load. The server counted {tokens.input_counted} of "
            f"{tokens.input} prompt tokens, and {tokens.output} of {tokens.output_asked} output tokens."
        )
    if summary.lengths_unchecked:
        found.append("the server sent neither usage nor token ids, so lengths are unchecked and no turn is judged.")
    if summary.slip_s and summary.slip_s.p99 > _NOTABLE_SLIP_S:
        found.append(
            f"turns waited for the answer before them past their recorded time, by {format_seconds(summary.slip_s.p99)}"
            " at p99. No latency counts that, and it made the load lighter than the trace's."
        )
    if summary.turns_without_answer:
        found.append(
            f"{summary.turns_without_answer} turns carry filler in place of the answer before them, which failed or "
            "had no token ids. That understates reuse; for a server without ids, use --prompt-format chat."
        )
    return [f"{summary.label}: {doubt}" for doubt in found]
