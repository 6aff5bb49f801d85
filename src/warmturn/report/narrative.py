"""What was run, what came of it, and what the figures cannot show, in sentences."""

from collections import Counter
from collections.abc import Sequence

from warmturn.measure.records import Summary
from warmturn.report.table import TIE_RATIO, format_seconds


def title(summaries: Sequence[Summary]) -> str:
    kind = "Timed workers, simulated speeds" if any(each.simulated for each in summaries) else "Live run"
    return f"{kind}: {summaries[0].settings['model']}"


def verdict(summaries: Sequence[Summary]) -> str | None:
    means_s = {each.label: each.latency_s.mean for each in summaries if each.latency_s}
    if len(means_s) < 2 or any(each.failed or each.partial for each in summaries):
        return None
    ranked = sorted(means_s, key=means_s.__getitem__)
    best_s = means_s[ranked[0]]
    tied = [label for label in ranked if means_s[label] <= best_s * TIE_RATIO]
    if len(tied) > 1:
        return f"{' and '.join(tied)} tied for the lowest mean latency, at about {format_seconds(best_s)}."
    lead = 1 - best_s / means_s[ranked[1]]
    return f"{ranked[0]} had the lowest mean latency: {format_seconds(best_s)}, {lead:.0%} below {ranked[1]}."


def facts(summaries: Sequence[Summary]) -> dict[str, str]:
    summary, settings = summaries[0], summaries[0].settings
    pace = (
        f"time scale {settings['time_scale']:g}, {settings['timing']} timing" if settings["time_scale"] else "unpaced"
    )
    source = settings["trace"] or "generated agent trace"
    stated = {
        "Workload": f"{source}: {summary.sessions} sessions, {summary.requests} turns",
        "Scales": f"length scale {settings['length_scale']:g}, {pace}, seed {settings['seed']}",
    }
    if profiles := [worker.profile for worker in summary.workers if worker.profile]:
        places = ", ".join(f"{each.name} on {each.profile.placement}" for each in summary.workers if each.profile)
        weights = ", random weights" if profiles[0].random_weights else ""
        stated["Workers"] = f"{places} ({profiles[0].hardware}; {profiles[0].dtype}{weights})"
    if "policy" in settings:
        threshold = settings["kvcache_direct_max_uncached_tokens"]
        stated["Routing"] = (
            f"policy {settings['policy']}; kvcache-centric goes direct up to {threshold} uncached tokens"
        )
    if transports := sorted({transport for each in summaries for transport in each.transports}):
        stated["Transfers"] = ", ".join(transports)
    allowance = f" + {settings['slo_ttft_prefill_factor']:g} x its estimated ideal prefill" if profiles else ""
    stated["A good turn"] = (
        f"TTFT within {settings['slo_ttft_s']:g} s{allowance}, TPOT within {settings['slo_tpot_ms']:g} ms"
    )
    return stated


def caveats(summaries: Sequence[Summary]) -> list[str]:
    found = []
    if any(each.simulated for each in summaries):
        found.append("Timed workers compute nothing: every time and every byte here comes from an analytic model.")
    places = Counter(worker.profile.placement for worker in summaries[0].workers if worker.profile)
    if shared := [place for place, workers in places.items() if workers > 1]:
        found.append(
            f"Workers share {', '.join(shared)} and take turns on it. That shows correctness and transfer "
            "speed, but not the isolation that a separate prefill worker buys."
        )
    if summaries[0].settings["length_scale"] < 1:
        found.append(
            "Lengths are scaled down, which shrinks attention's share of the work. Rankings may differ at full size."
        )
    for each in summaries:
        if each.failed:
            found.append(f"{each.label}: {each.failed} of {each.requests} turns failed. Times cover only the others.")
        if each.failed_pulls:
            found.append(f"{each.label}: {each.failed_pulls} pulls failed, and their tokens were computed again.")
        if each.preemptions:
            found.append(f"{each.label}: memory ran short, and requests were preempted {each.preemptions} times.")
        if each.sustained is False:
            limit_s = each.settings["max_mean_latency_s"]
            found.append(f"{each.label} did not sustain this load: its mean latency is above {limit_s:g} s.")
    return found
