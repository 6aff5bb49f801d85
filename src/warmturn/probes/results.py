"""What the probes write. What was not measured is null."""

from typing import Any, TypeAlias

from msgspec import Struct

from warmturn.common.statistics import Distribution
from warmturn.probes.facts import TYPES, WorkerFacts, first_difference

FORMAT_VERSION = 1


class ProbedServer(Struct, frozen=True):
    """One server, as it described itself."""

    url: str
    engine: str | None
    versions: dict[str, str]
    hardware: str | None
    # Known for built-in workers only.
    placement: str | None
    facts: WorkerFacts | None = None


class _Result(Struct, frozen=True, kw_only=True, tag_field="format"):
    format_version: int = FORMAT_VERSION
    model: str
    servers: list[ProbedServer]
    # The servers were timed workers, so every time comes from a model.
    simulated: bool
    # The probe was stopped before its end.
    partial: bool = False
    failed: int

    def server_facts(self) -> list[WorkerFacts]:
        """An early result has only the model's name, the engine and the hardware."""
        return [
            server.facts or WorkerFacts(engine=server.engine, served_model_name=self.model, hardware=server.hardware)
            for server in self.servers
        ]


class TransferRow(Struct, frozen=True, kw_only=True):
    input_tokens: int
    ok: bool
    error: str | None = None
    t_prefill_s: float | None = None
    # The destination's whole one-token request. `t_followup_s` is the same request with nothing to pull.
    t_transfer_s: float | None = None
    t_followup_s: float | None = None
    cached_followup: int | None = None
    # By the destination's own account, where it gives one.
    pulled_tokens: int | None = None
    t_pull_s: float | None = None
    t_prefill_start_unix: float | None = None
    t_prefill_end_unix: float | None = None
    t_transfer_start_unix: float | None = None
    t_transfer_end_unix: float | None = None
    t_followup_start_unix: float | None = None
    t_followup_end_unix: float | None = None


class TransferSize(Struct, frozen=True, kw_only=True):
    """The figures of one size, over its rows that are `ok`."""

    input_tokens: int
    n_ok: int
    transfer_s_mean: float | None
    transfer_s_p50: float | None
    transfer_s_p90: float | None
    transfer_s_min: float | None
    transfer_s_max: float | None
    prefill_s_p50: float | None
    followup_s_p50: float | None
    pull_s_p50: float | None
    # All of them, where the destination does not say.
    moved_tokens: int
    kv_bytes: int | None
    gb_per_s: float | None


class LinkFit(Struct, frozen=True):
    """The straight line through each size's median."""

    latency_s: float
    tokens_per_s: float
    gb_per_s: float | None


class TransferResult(_Result, frozen=True, kw_only=True, tag="warmturn-probe-transfer"):
    config_label: str
    kv_bytes_per_token: int | None
    form: str
    transport: str | None
    verified: bool
    src_host: str
    src_port: int
    dst_host: str
    dst_port: int
    src_engine_id: str | None
    dst_engine_id: str | None
    raw: list[TransferRow]
    summary: list[TransferSize]
    # The fits of the whole request, and of what the pull adds to it.
    fit: LinkFit | None
    pull_fit: LinkFit | None = None

    @property
    def label(self) -> str:
        return self.config_label


class InterferenceRow(Struct, frozen=True, kw_only=True):
    request_id: str
    # `decode` or `prefill`.
    workload: str
    variant: str
    prefill_size: int
    endpoint: str
    input_length: int
    max_tokens: int
    t_dispatch_unix: float
    t_finish_unix: float
    ttft_s: float | None
    tpot_s: float | None
    longest_chunk_gap_s: float | None
    latency_s: float
    lateness_s: float
    actual_output_tokens: int | None
    cached_tokens: int | None
    error: str | None


class Window(Struct, frozen=True, kw_only=True):
    """One cell of the sweep: a variant at a size."""

    format_version: int = FORMAT_VERSION
    variant: str
    prefill_size: int
    t_start_unix: float
    t_end_unix: float
    settings: dict[str, Any]
    requests: int
    failed: int
    error: str | None
    # Mean TPOT of the decodes that overlap an injection, over that of the others.
    interference_index: float | None
    overlapped_tpot_s: Distribution | None
    clean_tpot_s: Distribution | None
    longest_chunk_gap_s: float | None
    lateness_s: Distribution | None
    injection_latency_s: Distribution | None
    injection_cached_tokens: Distribution | None


class InterferenceResult(_Result, frozen=True, kw_only=True, tag="warmturn-probe-interference"):
    label: str
    windows: list[Window]


class EvictionRequest(Struct, frozen=True, kw_only=True):
    # The index of its prefix, from 0 for the oldest. None for the long request.
    index: int | None
    prompt_tokens: int
    cached_tokens: int | None
    completion_tokens: int | None
    # The server's own figure, the client's, and the server's for the prefill alone.
    e2e_latency_s: float | None
    client_latency_s: float
    prefill_latency_s: float | None
    retractions: int | None
    output_ids: list[int]
    error: str | None


class EvictionPhase(Struct, frozen=True, kw_only=True):
    requests: int
    duration_s: float
    # Prefixes whose first request here found any token cached.
    cached_prefixes: int
    cache_survival_rate: float
    total_cached_tokens: int
    mean_cached_tokens: float
    mean_e2e_latency_s: float | None
    p95_e2e_latency_s: float | None
    mean_client_latency_s: float | None
    p95_client_latency_s: float | None
    mean_prefill_latency_s: float | None
    p95_prefill_latency_s: float | None
    request_throughput_rps: float
    output_throughput_tps: float
    total_retractions: int | None


class EvictionResult(_Result, frozen=True, kw_only=True, tag="warmturn-probe-eviction"):
    label: str
    config: dict[str, int | None]
    capacity_tokens: int | None
    warm: EvictionPhase
    warm_requests: list[EvictionRequest]
    pressure: EvictionRequest
    probe: EvictionPhase
    probe_requests: list[EvictionRequest]
    probe_indices: list[int]
    output_ids: list[list[int]]

    def difference_from(self, facts: WorkerFacts) -> str | None:
        """The engine, its cache and its chunk size may differ, since they are what the probe compares."""
        for own in self.server_facts():
            if difference := first_difference(own, facts, ("device", "TP size", *TYPES)):
                return difference
        return None


ProbeResult: TypeAlias = TransferResult | InterferenceResult | EvictionResult
