"""Each probe's result in words and figures."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from warmturn.common.units import format_bytes
from warmturn.measure.summary import MAX_LATENESS_S
from warmturn.probes.facts import WorkerFacts
from warmturn.probes.results import (
    EvictionResult,
    InterferenceResult,
    LinkFit,
    ProbedServer,
    ProbeResult,
    TransferResult,
    TransferSize,
    Window,
)
from warmturn.report.grouping import grouped
from warmturn.report.narrative import TIMED_CAVEAT, shared_devices
from warmturn.report.section import Cell, Formatter, Row, Section, cell, format_count, format_seconds, format_share

_RATE = "{:,.2f}".format
_FEWEST_DECODES = 5


def group_probes(results: Sequence[ProbeResult]) -> list[list[ProbeResult]]:
    """Eviction results of the same prompts, model, types and hardware stand side by side. Every other stands alone."""
    return grouped(results, _are_comparable)


def _are_comparable(one: ProbeResult, other: ProbeResult) -> bool:
    if not (isinstance(one, EvictionResult) and isinstance(other, EvictionResult)):
        return False
    is_same_run = one.simulated == other.simulated and one.config == other.config
    return is_same_run and not any(map(one.difference_from, other.server_facts()))


def probe_section(group: Sequence[ProbeResult]) -> Section:
    if isinstance(group[0], TransferResult):
        return _transfer(group[0])
    if isinstance(group[0], InterferenceResult):
        return _interference(group[0])
    return _eviction([result for result in group if isinstance(result, EvictionResult)])


def _rate_of(fit: LinkFit) -> str:
    return f"{fit.gb_per_s:.3g} GB/s" if fit.gb_per_s else f"{fit.tokens_per_s:,.0f} tokens a second"


def _transfer(result: TransferResult) -> Section:
    verdict = None
    if fit := result.fit:
        verdict = f"Fitted: {format_seconds(fit.latency_s)} for any hand-off, then {_rate_of(fit)}."
        if pull := result.pull_fit:
            verdict += f" The pull alone: {format_seconds(pull.latency_s)}, then {_rate_of(pull)}."

    handoff = [f"{result.form} form"]
    if result.transport:
        handoff.append(result.transport)
    if result.kv_bytes_per_token:
        handoff.append(f"{format_bytes(result.kv_bytes_per_token)} of KV a token")
    facts = _servers(result)
    facts["Hand-off"] = ", ".join(handoff)
    facts["Times"] = 'the destination\'s whole one-token request. "Cached" is the same with nothing to pull'

    caveats = _caveats(result, "hand-offs", (row.error for row in result.raw))
    if not result.kv_bytes_per_token:
        caveats.append("The model's KV size is unknown here: give --kv-bytes-per-token for GB/s.")
    if not result.verified:
        caveats.append("No plain request checked the destination's cache afterwards.")
    are_pulls_counted = all(row.pulled_tokens is not None for row in result.raw if row.ok)
    if not are_pulls_counted and result.form != "concurrent":
        caveats.append("The destination does not say what it pulled, so a silent recompute would pass for a transfer.")
    return Section(
        title=_title("KV transfer", [result]),
        verdict=verdict,
        facts=facts,
        caveats=caveats,
        columns=["Tokens", "OK", "Mean", "p50", "p90", "Min", "Max", "GB/s", "Cached"],
        row_groups={"": list(map(_transfer_row, result.summary))},
    )


def _transfer_row(size: TransferSize) -> Row:
    cells = [
        cell(size.n_ok),
        cell(size.transfer_s_mean, format_seconds),
        cell(size.transfer_s_p50, format_seconds),
        cell(size.transfer_s_p90, format_seconds),
        cell(size.transfer_s_min, format_seconds),
        cell(size.transfer_s_max, format_seconds),
        cell(size.gb_per_s, _RATE),
        cell(size.followup_s_p50, format_seconds),
    ]
    return Row(f"{size.input_tokens:,}", cells)


def _interference(result: InterferenceResult) -> Section:
    row_groups: defaultdict[str, list[Row]] = defaultdict(list)
    caveats = _caveats(result, "cells", (window.error for window in result.windows))
    for window in result.windows:
        row_groups[window.variant].append(_interference_row(window))
        if window.interference_index and min(_decode_counts(window)) < _FEWEST_DECODES:
            caveats.append(f"An index that rests on fewer than {_FEWEST_DECODES} decodes is mostly noise.")
        if window.lateness_s and window.lateness_s.p99 > MAX_LATENESS_S:
            caveats.append("The client fell behind its schedule, so its own delays are in these times.")

    # A stored result may lack any of the settings.
    load = defaultdict(str, result.windows[0].settings if result.windows else {})
    facts = _servers(result)
    facts["Decodes"] = (
        f"{load['decode_qps']} a second, of {load['decode_prompt_tokens']} + {load['decode_output_tokens']} tokens, "
        f"for {load['duration_s']} s"
    )
    facts["Index"] = "mean TPOT of the decodes that overlap an injection, over that of the others"
    return Section(
        title=_title("Prefill against decodes", [result]),
        facts=facts,
        caveats=list(dict.fromkeys(caveats)),
        columns=["Variant, tokens", "Index", "TPOT alone", "Overlapped", "Prefill", "Longest gap", "Decodes"],
        row_groups=row_groups,
    )


def _interference_row(window: Window) -> Row:
    cells = [cell(window.interference_index, _RATE)]
    for times in (window.clean_tpot_s, window.overlapped_tpot_s, window.injection_latency_s):
        cells.append(cell(times.mean if times else None, format_seconds))
    cells.append(cell(window.longest_chunk_gap_s, format_seconds))
    cells.append(Cell("{} and {}".format(*_decode_counts(window))))
    return Row(f"{window.variant}, {window.prefill_size:,}", cells)


def _decode_counts(window: Window) -> list[int]:
    """Returns how many decodes overlapped an injection, and how many did not."""
    return [times.count if times else 0 for times in (window.overlapped_tpot_s, window.clean_tpot_s)]


def _eviction(results: list[EvictionResult]) -> Section:
    first = results[0]
    # A stored result may lack any of the settings.
    config = defaultdict[str, int | None](int, first.config)
    order = "newest first" if config["burst_target_index"] is None else f"all on prefix {config['burst_target_index']}"
    facts = {
        "Pressure": "{warm_prefixes} prefixes of {prefix_len} tokens, then one of {pressure_len}".format_map(config),
        "Probes": f"{len(first.probe_indices)}, {order}, {config['probe_concurrency']} at a time",
    }
    caveats = []
    for result in results:
        facts |= _servers(result, result.label if len(results) > 1 else "Server")
        requests = (*result.warm_requests, result.pressure, *result.probe_requests)
        caveats += _caveats(result, "requests", (request.error for request in requests))
    return Section(
        title=_title("Eviction", results),
        verdict=_eviction_verdict(results),
        facts=facts,
        caveats=list(dict.fromkeys(caveats)),
        columns=["", *(result.label for result in results)],
        row_groups=_eviction_rows(results),
    )


def _eviction_verdict(results: list[EvictionResult]) -> str | None:
    if any(result.failed for result in results):
        return None
    first = results[0]
    if len(results) == 1:
        return f"{first.probe.cached_prefixes} of {len(set(first.probe_indices))} probed prefixes survived."
    survivors = ", ".join(f"{result.probe.cached_prefixes} under {result.label}" for result in results)
    same_count = 0
    for first_ids, *other_ids in zip(*(result.output_ids for result in results), strict=False):
        if first_ids and all(ids == first_ids for ids in other_ids):
            same_count += 1
    return f"Prefixes that survived: {survivors}. Output ids agree in {same_count} of {len(first.output_ids)} probes."


def _eviction_rows(results: list[EvictionResult]) -> dict[str, list[Row]]:
    def row(name: str, field: str, formatter: Formatter = format_seconds) -> Row:
        return Row(name, [cell(getattr(result.probe, field), formatter) for result in results])

    return {
        "Cache": [
            Row("Capacity, in tokens", [cell(result.capacity_tokens) for result in results]),
            row("Survival", "cache_survival_rate", format_share),
            row("Cached tokens", "total_cached_tokens", format_count),
            row("Retractions", "total_retractions", format_count),
        ],
        "Speed": [
            row("Client latency, mean", "mean_client_latency_s"),
            row("Client latency, p95", "p95_client_latency_s"),
            row("Server latency, mean", "mean_e2e_latency_s"),
            row("Server latency, p95", "p95_e2e_latency_s"),
            row("Prefill latency, mean", "mean_prefill_latency_s"),
            row("Prefill latency, p95", "p95_prefill_latency_s"),
            row("Requests a second", "request_throughput_rps", _RATE),
            row("Output tokens a second", "output_throughput_tps", _RATE),
        ],
    }


def _title(kind: str, results: Sequence[ProbeResult]) -> str:
    simulated = ", simulated speeds" if any(result.simulated for result in results) else ""
    return f"{kind}{simulated}: {' against '.join(result.label for result in results)}"


def _servers(result: ProbeResult, name: str = "Servers") -> dict[str, str]:
    return {name: f"{result.model} on {' and '.join(map(_server_in_words, result.servers))}"}


def _server_in_words(server: ProbedServer) -> str:
    if server.placement:
        place = server.placement
    elif server.engine:
        version = server.versions.get(server.engine)
        engine = f"{server.engine} {version}" if version else server.engine
        place = f"{engine} at {server.url}"
    else:
        place = server.url
    details = [server.hardware] if server.hardware else []
    if server.facts:
        details += _settings_in_words(server.facts)
    return f"{place} ({', '.join(details)})" if details else place


def _settings_in_words(facts: WorkerFacts) -> list[str]:
    words = []
    if facts.tp_size and facts.tp_size > 1:
        words.append(f"TP size {facts.tp_size}")
    if facts.dtype:
        words.append("16-bit" if facts.dtype == "auto" else facts.dtype)
    if facts.quantization not in (None, "none"):
        words.append(f"{facts.quantization} weights")
    if facts.kv_cache_dtype not in (None, "auto"):
        words.append(f"{facts.kv_cache_dtype} KV")
    return words


def _caveats(result: ProbeResult, steps: str, errors: Iterable[str | None]) -> list[str]:
    """Returns the caveats that any probe can have. `steps` is the word for what it counts as failed."""
    caveats = []
    if result.simulated:
        caveats.append(TIMED_CAVEAT)
    elif shared_devices((server.url, server.placement) for server in result.servers if server.placement):
        caveats.append("The two workers share one device and take turns on it.")
    if result.partial:
        caveats.append(f"{result.label} was stopped before its end.")
    if result.failed > 0:
        first_error = next(filter(None, errors), None)
        caveats.append(f"{result.label}: {result.failed} {steps} failed: {first_error}")
    return caveats
