"""The GPUs for a load and their cost, in words and figures."""

import math
import shlex

from warmturn.report.exhibit import Cell, Exhibit, Row, format_seconds
from warmturn.report.narrative import VIRTUAL_CAVEAT
from warmturn.report.plans import format_rate, targets_in_words
from warmturn.sim.capacity import WORKING_DAY_S
from warmturn.sim.demand import LONGEST_PAUSE_AT_WORK_S, Demand
from warmturn.sim.purchase import (
    LONGEST_MEASURED_PROMPT_TOKENS,
    PAID_HOURS_A_MONTH,
    WORKED_HOURS_A_MONTH,
    Offer,
    Purchase,
    Upgrade,
)
from warmturn.sim.sizing import PRECISION

_COST_COLUMNS = ["a GPU-hour", "a month", "a user", "1M tokens", "1M output"]
_FEW_SESSIONS = 30


def purchase_exhibit(purchase: Purchase) -> Exhibit:
    settings, demand, best = purchase.settings, purchase.demand, purchase.offers[0]
    whom = f"{demand.users:,} users" if demand.users else "the busiest hour"
    facts = {
        "Workload": f"{settings['trace'] or 'generated agent trace'}, {purchase.trace_sessions:,} sessions",
        "Load": _load(demand),
        "Types": settings["data_types"],
        "Targets": targets_in_words(settings),
    }
    if best.cost:
        facts["Cost"] = (
            f"GPUs are paid for {PAID_HOURS_A_MONTH} hours a month, and carry this load for {WORKED_HOURS_A_MONTH}. "
            "Tokens are those of prompts, cached or not, and of answers"
        )
    return Exhibit(
        title=f"Simulated plan: {settings['model']} for {whom}, on {settings['engine']}",
        verdict=_verdict(best),
        facts=facts,
        caveats=[
            *(_upgrade(each, best, demand) for each in best.upgrades),
            *(f"No {name}: {cause}." for name, cause in purchase.ruled_out.items()),
            *(f"{offer.gpu}: {_basis(offer)} {_error(offer, settings['engine'])}" for offer in purchase.offers),
            *_limits_of_trace(purchase),
            VIRTUAL_CAVEAT,
            _how_to_check(purchase),
        ],
        columns=["", "GPUs", "hosts", "layout", "serves up to", "bound by", *(_COST_COLUMNS if best.cost else ())],
        sections={"": [_row(offer, demand, offer is best) for offer in purchase.offers]},
    )


def _load(demand: Demand) -> str:
    load = f"{format_rate(demand.sessions_per_hour)} sessions and {demand.turns_per_hour:,.0f} turns an hour"
    if not demand.users:
        return f"{load}, as in the trace's busiest hour"
    minutes = LONGEST_PAUSE_AT_WORK_S / 60
    return f"{load}: every user is at work on a session, and turns to another after a pause of {minutes:g} min"


def _served(sessions_per_hour: float, demand: Demand) -> str:
    if demand.users:
        return f"{math.floor(demand.users * (sessions_per_hour / demand.sessions_per_hour)):,} users"
    return f"{format_rate(sessions_per_hour)} sessions an hour"


def _money(amount: float | None) -> str:
    if amount is None:
        return ""
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.2f}" if amount >= 1 else format_rate(amount)


def _row(offer: Offer, demand: Demand, is_best: bool) -> Row:
    cells = [
        Cell(f"{offer.gpus:,}", is_best),
        Cell(f"{offer.hosts:,}"),
        Cell(offer.layout.in_words),
        Cell(_served(offer.sessions_per_hour, demand)),
        Cell(offer.binds or ""),
    ]
    if cost := offer.cost:
        amounts = (cost.gpu_hour, cost.month, cost.user_month, cost.million_tokens, cost.million_output_tokens)
        cells += [Cell(_money(amount)) for amount in amounts]
    return Row(offer.gpu, cells)


def _verdict(best: Offer) -> str:
    verdict = f"It takes {best.gpus:,} {best.gpu} on {best.hosts:,} host(s), as {best.layout.in_words}"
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
        return f"The next size up, for {upgrade.added_gpus} more GPU(s){price}, would serve {served}{how}."
    place = upgrade.kind.removesuffix("-tier")
    tier = f"A {place} tier for each worker (--{place}-cache-bytes {upgrade.tier_bytes / 1e9:.0f}GB)"
    gain = upgrade.sessions_per_hour / best.sessions_per_hour
    if gain <= PRECISION:
        return f"{tier} would gain nothing that this search can tell: {served}."
    return f"{tier} would serve {served}, or {gain:.2f} times as many. Plan with it to see if fewer GPUs do."


def _basis(offer: Offer) -> str:
    run = f"for {format_seconds(offer.measured_s)} after a warm-up, on every seed"
    if not offer.is_scaled:
        return f"simulated at full size {run}."
    return f"scaled up in proportion from {offer.simulated_layout.workers_in_words}, which was simulated {run}."


def _error(offer: Offer, engine: str) -> str:
    if offer.is_calibrated:
        return "Its step times are from your calibration."
    if (error := offer.expected_error) is None:
        return f"It is unchecked: no measured run of {engine} on this card says how far off that is."
    return (
        f"On {error.rows:,} measured rows of {engine} on this card, simulated TPOT was off by {error.tpot_p50:.0%} "
        f"at the median and {error.tpot_p90:.0%} at p90, and TTFT by {error.ttft_p50:.0%} and {error.ttft_p90:.0%}."
    )


def _limits_of_trace(purchase: Purchase) -> list[str]:
    limits = []
    if purchase.unmeasured_share and not all(offer.is_calibrated for offer in purchase.offers):
        limits.append(
            f"No measured row has a prompt longer than {LONGEST_MEASURED_PROMPT_TOKENS:,} tokens, and "
            f"{purchase.unmeasured_share:.0%} of these turns do. Run `calibrate` on one rented worker before you buy."
        )
    if purchase.trace_sessions < _FEW_SESSIONS:
        limits.append(f"The load repeats only {purchase.trace_sessions} session(s), so others may need another fleet.")
    if purchase.left_out:
        limits.append(f"{purchase.left_out:,} turns were left out for every card, as longer than the context.")
    limits += [
        f"{offer.gpu}: {offer.skipped_share:.1%} of the turns are longer than the context, and count as missed."
        for offer in purchase.offers
        if offer.skipped_share
    ]
    return limits


def _how_to_check(purchase: Purchase) -> str:
    fleet_file = shlex.quote(purchase.settings["write_fleet"] or "FILE")
    return (
        "A fleet near its limit can fill up over a day. To run one at full size, give `simulate` the trace, the targets"
        f" and --fleet {fleet_file} --session-rate {purchase.demand.sessions_per_hour:g} --steady-s {WORKING_DAY_S}."
    )
