"""What was run, what came of it, and what the figures cannot show, in sentences."""

from collections import Counter
from collections.abc import Sequence

from warmturn.measure.comparison import TIE_RATIO
from warmturn.measure.records import Summary
from warmturn.measure.summary import SIMULATED_ENGINE
from warmturn.report.section import format_seconds

TIMED_CAVEAT = "Timed workers compute nothing: every time and every byte here comes from an analytic model."

VIRTUAL_CAVEAT = "Simulated: the router and the scheduler are the real ones, and every time comes from a cost model."

_NOTABLE_SLIP_S = 1.0
_FACTS_OF_SOME_RUNS = ("Direct", "Transfers")


def title(summaries: Sequence[Summary]) -> str:
    kind = "Timed workers, simulated speeds" if any(each.simulated for each in summaries) else "Live run"
    kind = "Simulation" if all(map(_is_virtual, summaries)) else kind
    return f"{kind}: {', '.join(dict.fromkeys(each.settings['model'] for each in summaries))}"


def _is_virtual(summary: Summary) -> bool:
    return any(each.profile and each.profile.engine == SIMULATED_ENGINE for each in summary.workers)


def verdict(summaries: Sequence[Summary]) -> str | None:
    # From the schedule, or a client that held requests back would flatter its server.
    means_s = {
        each.label: each.latency_from_schedule_s.mean
        for each in summaries
        if each.latency_from_schedule_s and each.can_be_ranked
    }
    if len(means_s) < 2:
        return None
    among = "" if len(means_s) == len(summaries) else "Of the runs that can be ranked, "
    ranked = sorted(means_s, key=means_s.__getitem__)
    best_s = means_s[ranked[0]]
    tied = [label for label in ranked if means_s[label] <= best_s * TIE_RATIO]
    if len(tied) > 1:
        return f"{among}{' and '.join(tied)} tied for the lowest mean latency, at about {format_seconds(best_s)}."
    lead = 1 - best_s / means_s[ranked[1]]
    return f"{among}{ranked[0]} had the lowest mean latency: {format_seconds(best_s)}, {lead:.0%} below {ranked[1]}."


def facts(summaries: Sequence[Summary]) -> dict[str, str]:
    """Once where the runs agree, and for each where they do not."""
    stated, merged = [_facts_of(summary) for summary in summaries], dict[str, str]()
    for name in dict.fromkeys(name for each in stated for name in each):
        by_label = {summary.label: each[name] for summary, each in zip(summaries, stated, strict=True) if name in each}
        if len(set(by_label.values())) == 1 and (len(by_label) == len(summaries) or name in _FACTS_OF_SOME_RUNS):
            merged[name] = next(iter(by_label.values()))
        else:
            merged |= {f"{name}, {label}": fact for label, fact in by_label.items()}
    return merged


def shared_facts(summaries: Sequence[Summary]) -> dict[str, str]:
    first, *others = map(_facts_of, summaries)
    return {name: fact for name, fact in first.items() if all(each.get(name) == fact for each in others)}


def _facts_of(summary: Summary) -> dict[str, str]:
    settings = summary.settings
    pace = (
        f"time scale {settings['time_scale']:g}, {settings['timing']} timing" if settings["time_scale"] else "unpaced"
    )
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
    engines = [f"{name} {summary.versions[name]}" for name in ("vllm", "sglang") if name in summary.versions]
    profiles = [worker.profile for worker in summary.workers if worker.profile]
    if settings.get("session_rate"):
        stated["Load"] = f"{settings['session_rate']:g} sessions an hour"
    if settings.get("agents"):
        stated["Load"] = f"a closed loop of {settings['agents']} agents"
    if _is_virtual(summary):
        stated["Workers"] = _describe_workers(summary)
        stated["Costs"] = str(settings.get("cost_origin"))
    elif profiles:
        places = ", ".join(f"{each.name} on {each.profile.placement}" for each in summary.workers if each.profile)
        weights = ", random weights" if profiles[0].random_weights else ""
        stated["Workers"] = f"{places} ({profiles[0].hardware}; {profiles[0].dtype}{weights})"
    elif summary.workers:
        stated["Workers"] = ", ".join(each.name for each in summary.workers) + "".join(f" ({each})" for each in engines)
    elif url := settings.get("router_url"):
        stated["Server"] = f"{engines[0]} at {url}" if engines else str(url)
    if policy := settings.get("policy"):
        stated["Policy"] = str(policy)
    if (threshold := settings.get("kvcache_direct_max_uncached_tokens")) is not None:
        stated["Direct"] = f"under kvcache-centric, up to {threshold} uncached tokens"
    if summary.transports:
        stated["Transfers"] = ", ".join(summary.transports)
    stated["A good turn"] = (
        f"TTFT within {settings['slo_ttft_s']:g} s{_describe_allowance(summary)}, "
        f"TPOT within {settings['slo_tpot_ms']:g} ms"
    )
    return stated


def _describe_pauses(summary: Summary) -> str:
    limit_s = summary.settings.get("max_think_s")
    if limit_s is None or summary.pauses_cut == 0:
        return "as recorded"
    if summary.pauses_cut is None:
        return f"any over {limit_s:g} s were cut to that"
    return f"{summary.pauses_cut} cut to {limit_s:g} s"


def _describe_allowance(summary: Summary) -> str:
    allowance = f" + {summary.settings['slo_ttft_prefill_factor']:g} x its estimated ideal prefill"
    if basis := summary.settings.get("ideal_prefill_of"):
        return f"{allowance} ({basis})"
    # A run that names no basis took its workers' own, and had none if they did not give one.
    return allowance if any(worker.profile for worker in summary.workers) else ""


def _describe_workers(summary: Summary) -> str:
    kinds = Counter(
        f"{each.role} on {each.profile.hardware}, with {each.profile.capacity_tokens:,} tokens"
        + f" and {each.profile.host_capacity_tokens:,} on the host" * bool(each.profile.host_capacity_tokens)
        for each in summary.workers
        if each.profile
    )
    return "; ".join(f"{count} {kind}" for kind, count in kinds.items())


def origin_caveats(summaries: Sequence[Summary]) -> list[str]:
    """About the workers and the workload, and not about how a run went."""
    found = []
    if any(each.simulated for each in summaries):
        found.append(VIRTUAL_CAVEAT if all(map(_is_virtual, summaries)) else TIMED_CAVEAT)
    # Timed workers compute nothing, so they take no turns.
    profiles = [worker.profile for worker in summaries[0].workers if worker.profile]
    places = Counter(profile.placement for profile in profiles if profile.engine != "timed")
    if shared := [place for place, workers in places.items() if workers > 1]:
        found.append(
            f"Workers share {', '.join(shared)} and take turns on it. That shows correctness and transfer "
            "speed, but not the isolation that a separate prefill worker buys."
        )
    if summaries[0].settings["length_scale"] < 1:
        found.append(
            "Lengths are scaled down, which shrinks attention's share of the work. Rankings may differ at full size."
        )
    return found


def caveats(summaries: Sequence[Summary]) -> list[str]:
    found = origin_caveats(summaries)
    found += dict.fromkeys(_cut_pauses(each) for each in summaries if each.pauses_cut)
    for each in summaries:
        found += _doubts_about_the_client(each)
        found += _turns_not_served(each)
        if each.sessions_left_out:
            found.append(
                f"{each.label}: {each.sessions_left_out} sessions that were under way at the start were refused, and "
                "left out: they would never have begun. They count for nothing, so the load was lighter than asked."
            )
        if each.side_calls_failed:
            found.append(
                f"{each.label}: {each.side_calls_failed} of {each.side_calls} side calls failed or were cut short, "
                "which made the load lighter."
            )
        if each.failed_pulls:
            found.append(f"{each.label}: {each.failed_pulls} pulls failed, and their tokens were computed again.")
        if each.preemptions:
            found.append(f"{each.label}: memory ran short, and requests were preempted {each.preemptions} times.")
        if each.sustained is False and not each.turns_not_served and not each.sessions_left_out:
            limit_s = each.settings["max_mean_latency_s"]
            found.append(f"{each.label} did not sustain this load: its mean latency is above {limit_s:g} s.")
        if len(summaries) > 1 and not each.can_be_ranked:
            found.append(f"{each.label} is not ranked, since it is not known to have served every request in full.")
    return found


def _cut_pauses(summary: Summary) -> str:
    return (
        f"Pauses: {_describe_pauses(summary)}, so caches had less time to go cold than in the trace. "
        "A higher --max-think-s keeps them whole."
    )


def _turns_not_served(summary: Summary) -> list[str]:
    """Each of these counts as a missed turn."""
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
    return [f"{summary.label}: {count} of {summary.turns} turns {fate}" for fate, count in counts.items() if count]


def _doubts_about_the_client(summary: Summary) -> list[str]:
    found, tokens = [], summary.tokens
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
