"""The GPUs for a load and their cost, in words and figures."""

import math
import shlex

from warmturn.common.units import counted
from warmturn.fleet.settings import ROLES
from warmturn.plan_formats.purchase import (
    LONGEST_MEASURED_PROMPT_TOKENS,
    LONGEST_PAUSE_AT_WORK_S,
    PAID_HOURS_A_MONTH,
    SIZING_PRECISION,
    WORKED_HOURS_A_MONTH,
    Demand,
    Offer,
    Purchase,
    Upgrade,
)
from warmturn.report.narrative import VIRTUAL_CAVEAT
from warmturn.report.plans import targets_in_words
from warmturn.report.section import Cell, Row, Section, format_rate, format_seconds
from warmturn.sim.capacity import WORKING_DAY_S

_COST_ROWS = {
    "gpu_hour": "A GPU-hour",
    "month": "A month",
    "user_month": "A user, a month",
    "million_tokens": "A million tokens",
    "million_output_tokens": "A million output tokens",
}
_FEW_SESSIONS = 30


def purchase_section(purchase: Purchase) -> Section:
    settings = purchase.settings
    demand = purchase.demand
    best = purchase.offers[0]
    whom = counted(demand.users, "user") if demand.users else "the busiest hour"
    sessions = counted(purchase.trace_sessions, "session")
    facts = {
        "Workload": f"{settings['trace'] or 'generated agent trace'}, {sessions}, not counting sub-agents",
        "Load": _load(demand),
        "Types": settings["data_types"],
        "Targets": targets_in_words(settings),
    }
    if best.cost:
        facts["Cost"] = (
            f"GPUs are paid for {PAID_HOURS_A_MONTH} hours a month, and carry this load for {WORKED_HOURS_A_MONTH}. "
            "Tokens are those of prompts, cached or not, and of answers"
        )
    return Section(
        title=f"Simulated plan: {settings['model']} for {whom}, on {settings['engine']}",
        verdict=offer_in_words(best),
        facts=facts,
        caveats=_caveats(purchase),
        columns=["", *(offer.gpu for offer in purchase.offers)],
        row_groups=_row_groups(purchase),
    )


def _caveats(purchase: Purchase) -> list[str]:
    best = purchase.offers[0]
    engine = purchase.settings["engine"]
    caveats = [_upgrade(upgrade, best, purchase.demand) for upgrade in best.upgrades]
    if not best.upgrades:
        caveats.append("The trials of upgrades were stopped, so what a larger fleet or a tier would gain is unknown.")
    caveats += [f"No {name}: {cause}." for name, cause in purchase.ruled_out.items()]
    caveats += [f"{offer.gpu}: {_basis(offer)} {_error(offer, engine)}" for offer in purchase.offers]
    caveats += _limits_of_ranks(purchase)
    caveats += _limits_of_trace(purchase)
    return [*caveats, VIRTUAL_CAVEAT, _how_to_check(purchase)]


def _load(demand: Demand) -> str:
    load = f"{format_rate(demand.sessions_per_hour)} sessions and {demand.turns_per_hour:,.0f} turns an hour"
    if not demand.users:
        return f"{load}, as in the trace's busiest hour"
    minutes = LONGEST_PAUSE_AT_WORK_S / 60
    return (
        f"{load}, or {demand.turns_per_hour / demand.users:,.0f} for each user. "
        f"All are at work at once, and turn to another session after a pause of {minutes:g} min"
    )


def _served(sessions_per_hour: float, demand: Demand) -> str:
    if demand.users:
        return counted(math.floor(demand.users * (sessions_per_hour / demand.sessions_per_hour)), "user")
    return f"{format_rate(sessions_per_hour)} sessions an hour"


def _money(amount: float) -> str:
    if amount >= 100:
        return f"{amount:,.0f}"
    if amount >= 1:
        return f"{amount:.2f}"
    return format_rate(amount)


def _row_groups(purchase: Purchase) -> dict[str, list[Row]]:
    offers = purchase.offers
    fleet = [
        Row("GPUs", [Cell(f"{offer.gpus:,}", is_best=offer is offers[0]) for offer in offers]),
        Row("Hosts", [Cell(f"{offer.hosts:,}") for offer in offers]),
        Row("Workers", [Cell(offer.layout.workers_in_words) for offer in offers]),
        Row("Routing", [Cell(f"{offer.layout.mechanism}, {offer.layout.policy}") for offer in offers]),
        Row("Serves", [Cell(_served(offer.sessions_per_hour, purchase.demand)) for offer in offers]),
        Row("Bound by", [Cell(offer.binds or "") for offer in offers]),
    ]
    costs = [
        Row(name, [Cell(_money(getattr(offer.cost, field))) for offer in offers])
        for field, name in _COST_ROWS.items()
        if getattr(offers[0].cost, field, None) is not None
    ]
    return {"": fleet, "Cost": costs}


def offer_in_words(best: Offer) -> str:
    gpus = counted(best.gpus, "GPU")
    hosts = counted(best.hosts, "host")
    verdict = f"It takes {gpus} ({best.gpu}) on {hosts}, as {best.layout.in_words}"
    if best.spare_gpus:
        verdict += f", with {best.spare_gpus} of the GPUs to spare"
    if best.cost:
        verdict += f", for {_money(best.cost.month)} a month"
    return f"{verdict}."


def _upgrade(upgrade: Upgrade, best: Offer, demand: Demand) -> str:
    served = _served(upgrade.sessions_per_hour, demand)
    if upgrade.kind == "workers":
        price = f" and {_money(best.cost.month * upgrade.added_gpus / best.gpus)} more a month" if best.cost else ""
        how = ", in proportion" if upgrade.is_scaled else ""
        return f"The next size up, for {counted(upgrade.added_gpus, 'more GPU')}{price}, would serve {served}{how}."
    change = f"Serving in 8 bits ({upgrade.flags})" if upgrade.kind == "8-bit" else _tier(upgrade)
    gain = upgrade.sessions_per_hour / best.sessions_per_hour
    if gain <= SIZING_PRECISION:
        return f"{change} would gain nothing that this search can tell: {served}."
    return f"{change} would serve about {served}, or {gain:.1f} times as many. Plan with it to see if fewer GPUs do."


def _tier(upgrade: Upgrade) -> str:
    place = upgrade.kind.removesuffix("-tier")
    size_gb = upgrade.tier_bytes / 1e9
    flag = f"--{place}-cache-bytes {size_gb:.0f}GB"
    if upgrade.tiers_per_worker > 1:
        flag += f", which each of its {upgrade.tiers_per_worker} data-parallel ranks takes"
    return f"A {place} tier of {upgrade.tiers_per_worker * size_gb:,.0f} GB for each worker ({flag})"


def _basis(offer: Offer) -> str:
    run = f"for {format_seconds(offer.measured_s)} after a warm-up, on every seed"
    basis = f"simulated at full size {run}."
    if offer.is_scaled:
        basis = f"scaled in proportion from {offer.simulated_layout.workers_in_words}, which was simulated {run}."
    if day := offer.day:
        basis += (
            f" Then {day.layout.workers_in_words} served {format_rate(day.trial.sessions_per_hour)} sessions an hour "
            f"for {format_seconds(day.measured_s)}, with {day.trial.attainment:.1%} of the turns on target."
        )
    return basis


def _error(offer: Offer, engine: str) -> str:
    if offer.is_calibrated:
        return "Its step times are from your calibration."
    if (error := offer.expected_error) is None:
        return f"It is unchecked: no measured run of {engine} on this card says how far off that is."
    return (
        f"On {error.rows:,} measured rows of {engine} on this card, simulated TPOT was off by {error.tpot_p50:.0%} "
        f"at the median and {error.tpot_p90:.0%} at p90, and TTFT by {error.ttft_p50:.0%} and {error.ttft_p90:.0%}."
    )


def _has_data_parallel_ranks(offer: Offer) -> bool:
    return any(offer.layout.dp_size(role) > 1 for role in ROLES)


def _limits_of_ranks(purchase: Purchase) -> list[str]:
    if not any(map(_has_data_parallel_ranks, purchase.offers)):
        return []
    return [
        "DP is data-parallel attention, and EP expert parallelism. No measured row has DP, and a worker's ranks are "
        "simulated as one cache with its work evenly spread, which flatters it. --direct-tp-size asks for plain TP."
    ]


def _limits_of_trace(purchase: Purchase) -> list[str]:
    limits = []
    if purchase.unmeasured_share and not all(offer.is_calibrated for offer in purchase.offers):
        # `calibrate` takes no server with several such ranks.
        check = "`replay` a share of the load" if _has_data_parallel_ranks(purchase.offers[0]) else "run `calibrate`"
        limits.append(
            f"No measured row has a prompt longer than {LONGEST_MEASURED_PROMPT_TOKENS:,} tokens, and "
            f"{purchase.unmeasured_share:.0%} of these turns do. Before you buy, {check} on one rented worker."
        )
    if purchase.trace_sessions < _FEW_SESSIONS:
        sessions = counted(purchase.trace_sessions, "session")
        limits.append(f"The load repeats only {sessions}, so others may need another fleet.")
    if purchase.left_out:
        limits.append(f"{purchase.left_out:,} turns were left out for every card, as longer than the context.")
    limits += [
        f"{offer.gpu}: {offer.skipped_share:.1%} of the turns are longer than the context, and count as missed. "
        "That leaves fewer misses for the others, so fewer GPUs may do with --leave-out-too-long."
        for offer in purchase.offers
        if offer.skipped_share
    ]
    return limits


def _how_to_check(purchase: Purchase) -> str:
    fleet_file = shlex.quote(purchase.settings["write_fleet"] or "FILE")
    flags = f"--fleet {fleet_file} --session-rate {purchase.demand.sessions_per_hour:g} --steady-s {WORKING_DAY_S}"
    if purchase.settings["leave_out_too_long"]:
        flags += " --leave-out-too-long"
    return f"To try another day, give `simulate` the trace, the targets, a --seed and {flags}."
