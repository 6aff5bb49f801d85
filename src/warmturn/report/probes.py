"""Each probe's result in words and figures."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from warmturn.common.units import format_bytes
from warmturn.measure.summary import MAX_LATENESS_S
from warmturn.probes.facts import WorkerFacts
from warmturn.probes.results import EvictionResult, InterferenceResult, LinkFit, Probed, ProbeResult, TransferResult
from warmturn.report.narrative import TIMED_CAVEAT
from warmturn.report.section import Cell, Row, Section, cell, format_seconds, format_share

_RATE = "{:,.2f}".format
_FEWEST_DECODES = 5


def group_probes(results: Sequence[ProbeResult]) -> list[list[ProbeResult]]:
    """Eviction results of the same prompts, model, types and hardware stand side by side. Every other stands alone."""
    groups: list[list[ProbeResult]] = []
    for result in results:
        fitting = next((group for group in groups if all(_are_comparable(each, result) for each in group)), None)
        if fitting is None:
            groups.append([result])
        else:
            fitting.append(result)
    return groups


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
    rows = [
        Row(
            f"{size.input_tokens:,}",
            [
                cell(size.n_ok),
                *(
                    cell(getattr(size, f"transfer_s_{name}"), format_seconds)
                    for name in ("mean", "p50", "p90", "min", "max")
                ),
                cell(size.gb_per_s, _RATE),
                cell(size.followup_s_p50, format_seconds),
            ],
        )
        for size in result.summary
    ]
    verdict = None
    if fit := result.fit:
        verdict = f"Fitted: {format_seconds(fit.latency_s)} for any hand-off, then {_rate_of(fit)}."
        if pull := result.pull_fit:
            verdict += f" The pull alone: {format_seconds(pull.latency_s)}, then {_rate_of(pull)}."
    size = f"{format_bytes(result.kv_bytes_per_token)} of KV a token" if result.kv_bytes_per_token else None
    counted = all(row.pulled_tokens is not None for row in result.raw if row.ok)
    applying = {
        "The model's KV size is unknown here: give --kv-bytes-per-token for GB/s.": size is None,
        "No plain request checked the destination's cache afterwards.": not result.verified,
        "The destination does not say what it pulled, so a silent recompute would pass for a transfer.": (
            not counted and result.form != "concurrent"
        ),
    }
    failure = next((row.error for row in result.raw if row.error), None)
    return Section(
        title=_title("KV transfer", [result]),
        verdict=verdict,
        facts=_servers(result)
        | {
            "Hand-off": ", ".join(filter(None, (f"{result.form} form", result.transport, size))),
            "Times": 'the destination\'s whole one-token request. "Cached" is the same with nothing to pull',
        },
        caveats=_caveats(result, f"hand-offs failed: {failure}") + [text for text, does in applying.items() if does],
        columns=["Tokens", "OK", "Mean", "p50", "p90", "Min", "Max", "GB/s", "Cached"],
        row_groups={"": rows},
    )


def _interference(result: InterferenceResult) -> Section:
    row_groups: defaultdict[str, list[Row]] = defaultdict(list)
    doubts: dict[str, None] = {}
    for window in result.windows:
        times = (window.clean_tpot_s, window.overlapped_tpot_s, window.injection_latency_s)
        cells = [
            cell(window.interference_index, _RATE),
            *(cell(each.mean if each else None, format_seconds) for each in times),
        ]
        counts = [each.count if each else 0 for each in (window.overlapped_tpot_s, window.clean_tpot_s)]
        cells += [cell(window.longest_chunk_gap_s, format_seconds), Cell("{} and {}".format(*counts))]
        if window.interference_index and min(counts) < _FEWEST_DECODES:
            doubts[f"An index that rests on fewer than {_FEWEST_DECODES} decodes is mostly noise."] = None
        if window.lateness_s and window.lateness_s.p99 > MAX_LATENESS_S:
            doubts["The client fell behind its schedule, so its own delays are in these times."] = None
        row_groups[window.variant].append(Row(f"{window.variant}, {window.prefill_size:,}", cells))
    load = result.windows[0].settings if result.windows else {}
    stated = "{decode_qps} a second, of {decode_prompt_tokens} + {decode_output_tokens} tokens, for {duration_s} s"
    failure = next((window.error for window in result.windows if window.error), None)
    return Section(
        title=_title("Prefill against decodes", [result]),
        facts=_servers(result)
        | {
            "Decodes": stated.format_map(defaultdict(str, load)),
            "Index": "mean TPOT of the decodes that overlap an injection, over that of the others",
        },
        caveats=_caveats(result, f"cells failed: {failure}") + list(doubts),
        columns=["Variant, tokens", "Index", "TPOT alone", "Overlapped", "Prefill", "Longest gap", "Decodes"],
        row_groups=row_groups,
    )


def _eviction(results: list[EvictionResult]) -> Section:
    def row(name: str, field: str, spell: Callable[[float], str] = format_seconds) -> Row:
        return Row(name, [cell(getattr(result.probe, field), spell) for result in results])

    first, config, count = results[0], defaultdict[str, int | None](int, results[0].config), "{:,.0f}".format
    verdict = f"{first.probe.cached_prefixes} of {len(set(first.probe_indices))} probed prefixes survived."
    if len(results) > 1:
        survivors = ", ".join(f"{result.probe.cached_prefixes} under {result.label}" for result in results)
        same = sum(
            all(ids[0] and each == ids[0] for each in ids)
            for ids in zip(*(r.output_ids for r in results), strict=False)
        )
        verdict = f"Prefixes that survived: {survivors}. Output ids agree in {same} of {len(first.output_ids)} probes."
    order = "newest first" if config["burst_target_index"] is None else f"all on prefix {config['burst_target_index']}"
    facts = {
        "Pressure": "{warm_prefixes} prefixes of {prefix_len} tokens, then one of {pressure_len}".format_map(config),
        "Probes": f"{len(first.probe_indices)}, {order}, {config['probe_concurrency']} at a time",
    }
    caveats = []
    for result in results:
        facts |= _servers(result, result.label if len(results) > 1 else "Server")
        requests = (*result.warm_requests, result.pressure, *result.probe_requests)
        caveats += _caveats(result, f"requests failed: {next((each.error for each in requests if each.error), None)}")
    return Section(
        title=_title("Eviction", results),
        verdict=None if any(result.failed for result in results) else verdict,
        facts=facts,
        caveats=list(dict.fromkeys(caveats)),
        columns=["", *(result.label for result in results)],
        row_groups={
            "Cache": [
                Row("Capacity, in tokens", [cell(result.capacity_tokens) for result in results]),
                row("Survival", "cache_survival_rate", format_share),
                row("Cached tokens", "total_cached_tokens", count),
                row("Retractions", "total_retractions", count),
            ],
            "Speed": [
                *(
                    row(f"{name} latency, {statistic}", f"{statistic}_{field}_latency_s")
                    for name, field in (("Client", "client"), ("Server", "e2e"), ("Prefill", "prefill"))
                    for statistic in ("mean", "p95")
                ),
                row("Requests a second", "request_throughput_rps", _RATE),
                row("Output tokens a second", "output_throughput_tps", _RATE),
            ],
        },
    )


def _title(kind: str, results: Sequence[ProbeResult]) -> str:
    simulated = ", simulated speeds" if any(result.simulated for result in results) else ""
    return f"{kind}{simulated}: {' against '.join(result.label for result in results)}"


def _servers(result: ProbeResult, name: str = "Servers") -> dict[str, str]:
    return {name: f"{result.model} on {' and '.join(map(_server_in_words, result.servers))}"}


def _server_in_words(server: Probed) -> str:
    engine = " ".join(filter(None, (server.engine, server.versions.get(server.engine or ""))))
    place = server.placement or (f"{engine} at {server.url}" if engine else server.url)
    details = ", ".join(filter(None, [server.hardware, *(_settings_in_words(server.facts) if server.facts else [])]))
    return f"{place} ({details})" if details else place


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


def _caveats(result: ProbeResult, failures: str) -> list[str]:
    places = Counter((server.url.rpartition(":")[0], server.placement) for server in result.servers if server.placement)
    is_shared = any(count > 1 for count in places.values())
    applying = {
        TIMED_CAVEAT: result.simulated,
        "The two workers share one device and take turns on it.": is_shared and not result.simulated,
        f"{result.label} was stopped before its end.": result.partial,
        f"{result.label}: {result.failed} {failures}": result.failed > 0,
    }
    return [caveat for caveat, applies in applying.items() if applies]
