"""Hand-off time against KV size."""

import asyncio
import statistics
from collections.abc import Callable

from yarl import URL

from warmturn.common.errors import RunError, require
from warmturn.common.statistics import distribution
from warmturn.measure.exchange import Exchange
from warmturn.probes.facts import TYPES, first_difference
from warmturn.probes.handoffs import Handoffs
from warmturn.probes.results import LinkFit, TransferResult, TransferRow, TransferSize
from warmturn.probes.served_model import find_kv_bytes_per_token
from warmturn.probes.settings import TransferSettings, parse_sizes
from warmturn.probes.target import Target, unix_time
from warmturn.worker.settings import BLOCK_TOKENS

_USUAL_SIZES = [512 << shift for shift in range(8)]
_SOURCE_BOOTSTRAP_PORT = 8998
_DESTINATION_BOOTSTRAP_PORT = 8999
# A follow-up has one token more, and one of output. Without the first, its last block could not be a hit.
_SPARE_TOKENS = 2
_LEAST_CACHED_SHARE = 0.9
_SOURCES_METRIC = "vllm:prompt_tokens_by_source_total"
_METRIC_ATTEMPTS = 10
_METRIC_RETRY_S = 0.1


class TransferProbe:
    def __init__(self, source: Target, destination: Target, settings: TransferSettings, model_path: str | None) -> None:
        self._source = source
        self._destination = destination
        self._settings = settings
        self._rows: list[TransferRow] = []
        self._transport: str | None = None
        difference = first_difference(source.facts, destination.facts, ("engine", *TYPES))
        require(not difference, f"the source and the destination differ in their {difference}")
        self._bytes_per_token = find_kv_bytes_per_token(source, model_path, settings.kv_bytes_per_token)
        # Built-in workers speak both of vLLM's forms. Naming a bootstrap port asks for the one that uses it.
        names_port = settings.form == "auto" and source.profile and settings.src_bp and settings.urls()
        self._handoffs = Handoffs(
            source,
            destination,
            "transfer-id" if names_port else settings.form,
            settings.src_bp or _SOURCE_BOOTSTRAP_PORT,
            settings.dst_bp or _DESTINATION_BOOTSTRAP_PORT,
        )
        require(
            settings.skip_verify or self._handoffs.form != "concurrent",
            "SGLang's decode worker takes no plain request to verify with: add --skip-verify",
        )
        self._sizes = parse_sizes(settings, "sizes") or _usual_sizes(source, destination)
        for target in (source, destination):
            target.require_fit(max(self._sizes, default=_USUAL_SIZES[0]) + _SPARE_TOKENS, "--sizes")
        self.step_count = len(self._sizes) * settings.repeats

    async def run(self, on_step: Callable[[bool], None]) -> None:
        if not self._settings.skip_verify:
            await self._destination.require_reported_hits()
        # The first hand-off also pays for the two servers' handshake.
        first = await self._measure(self._sizes[0])
        if first.t_transfer_s is None:
            raise RunError(f"the first hand-off failed: {first.error}")
        for size in self._sizes:
            for _ in range(self._settings.repeats):
                row = await self._measure(size)
                self._rows.append(row)
                on_step(not row.ok)

    def result(self) -> TransferResult | None:
        if not self._rows:
            return None
        sizes = [self._summarise(size) for size in sorted({row.input_tokens for row in self._rows})]
        source = URL(self._source.url)
        destination = URL(self._destination.url)
        return TransferResult(
            model=self._source.card.id,
            servers=[self._source.describe(), self._destination.describe()],
            simulated=self._source.facts.engine == "timed",
            partial=len(self._rows) < self.step_count,
            failed=sum(not row.ok for row in self._rows),
            config_label=self._settings.label,
            kv_bytes_per_token=self._bytes_per_token,
            form=self._handoffs.form,
            transport=self._transport,
            verified=not self._settings.skip_verify,
            src_host=source.host or "",
            src_port=source.port or 0,
            dst_host=destination.host or "",
            dst_port=destination.port or 0,
            src_engine_id=self._handoffs.source_engine_id,
            dst_engine_id=self._handoffs.destination_engine_id,
            raw=self._rows,
            summary=sizes,
            fit=fit_link(sizes, self._bytes_per_token),
            pull_fit=fit_link(sizes, self._bytes_per_token, lambda size: size.followup_s_p50),
        )

    async def _measure(self, size: int) -> TransferRow:
        prompt = self._source.prompt(size + 1)
        pulled_before = await self._pulled_so_far()
        legs = await self._handoffs.carry(prompt[:size])
        steps: dict[str, Exchange | None] = {"prefill": legs.prefill, "transfer": legs.pull, "followup": None}
        pulled_tokens = None
        pull_s = None
        if legs.pull and not legs.pull.error:
            if not self._settings.skip_verify:
                steps["followup"] = await self._destination.complete(prompt)
            if legs.pull.report:
                leg = legs.pull.report.legs[-1]
                pulled_tokens = leg.pulled_tokens
                pull_s = leg.pull_s
                self._transport = leg.transport or self._transport
            elif pulled_before is not None:
                pulled_tokens = await self._pulled_since(pulled_before)
        for target in (self._source, self._destination):
            await target.idle.verify()
        times: dict[str, float] = {}
        for name, step in steps.items():
            if step and not step.error:
                times[f"t_{name}_s"] = step.latency_s
                times[f"t_{name}_start_unix"] = unix_time(step.sent_s)
                times[f"t_{name}_end_unix"] = unix_time(step.ended_s)
        error = _fault(size, steps, pulled_tokens)
        return TransferRow(
            input_tokens=size,
            ok=error is None,
            error=error,
            cached_followup=steps["followup"].cached_tokens if steps["followup"] else None,
            pulled_tokens=pulled_tokens,
            t_pull_s=pull_s,
            **times,
        )

    async def _pulled_so_far(self) -> float | None:
        if self._destination.facts.engine != "vllm":
            return None
        metrics = await self._destination.inspector.metrics()
        pulled_tokens = metrics.total(_SOURCES_METRIC, source="external_kv_transfer")
        require(
            pulled_tokens is not None,
            f"{self._destination.url} has no {_SOURCES_METRIC}, which tells a transfer from a recompute: upgrade vLLM",
        )
        return pulled_tokens

    async def _pulled_since(self, before: float) -> int:
        # The counter moves a moment after the answer.
        for _ in range(_METRIC_ATTEMPTS):
            after = await self._pulled_so_far() or 0
            if after > before:
                return int(after - before)
            await asyncio.sleep(_METRIC_RETRY_S)
        return 0

    def _summarise(self, size: int) -> TransferSize:
        rows = [row for row in self._rows if row.input_tokens == size and row.ok]
        times = distribution(row.t_transfer_s for row in rows)
        moved_tokens = statistics.median_low([min(row.pulled_tokens or size, size) for row in rows] or [size])
        state_bytes = self._source.profile.state_bytes if self._source.profile else 0
        kv_bytes = moved_tokens * self._bytes_per_token + state_bytes

        def median(seconds_of: Callable[[TransferRow], float | None]) -> float | None:
            found = distribution(map(seconds_of, rows))
            return found.p50 if found else None

        return TransferSize(
            input_tokens=size,
            n_ok=len(rows),
            transfer_s_mean=times.mean if times else None,
            transfer_s_p50=times.p50 if times else None,
            transfer_s_p90=times.p90 if times else None,
            transfer_s_min=times.min if times else None,
            transfer_s_max=times.max if times else None,
            prefill_s_p50=median(lambda row: row.t_prefill_s),
            followup_s_p50=median(lambda row: row.t_followup_s),
            pull_s_p50=median(lambda row: row.t_pull_s),
            moved_tokens=moved_tokens,
            kv_bytes=kv_bytes,
            gb_per_s=kv_bytes / times.p50 / 1e9 if times else None,
        )


def _usual_sizes(source: Target, destination: Target) -> list[int]:
    sizes = source.fitting_sizes(_USUAL_SIZES, _SPARE_TOKENS)
    return [size for size in sizes if destination.fits(size + _SPARE_TOKENS)]


def fit_link(
    sizes: list[TransferSize], bytes_per_token: int, other_s: Callable[[TransferSize], float | None] = lambda _: 0.0
) -> LinkFit | None:
    """Fits a line to each size's time less `other_s`. It needs two sizes, and times that grow with size."""
    points = {}
    for size in sizes:
        left_out_s = other_s(size)
        if size.transfer_s_p50 is not None and left_out_s is not None:
            points[size.moved_tokens] = size.transfer_s_p50 - left_out_s
    if len(points) < 2:
        return None
    per_token_s, latency_s = statistics.linear_regression(list(points), list(points.values()))
    if latency_s < 0:
        per_token_s, latency_s = statistics.linear_regression(list(points), list(points.values()), proportional=True)
    if per_token_s <= 0:
        return None
    return LinkFit(latency_s, 1 / per_token_s, bytes_per_token / per_token_s / 1e9)


def _fault(size: int, steps: dict[str, Exchange | None], pulled_tokens: int | None) -> str | None:
    for name, step in steps.items():
        if step and step.error:
            return f"{name}: {step.error}"
    # A destination that quietly computes the prompt itself has it cached afterwards too. Ours compute the last block.
    if pulled_tokens is not None and pulled_tokens + BLOCK_TOKENS < _LEAST_CACHED_SHARE * size:
        pull = steps["transfer"]
        error = pull.report.legs[-1].pull_error if pull and pull.report else None
        cause = f" ({error})" if error else ""
        return f"the destination pulled {pulled_tokens} of {size} tokens and computed the rest{cause}"
    followup = steps["followup"]
    if followup and (followup.cached_tokens or 0) < _LEAST_CACHED_SHARE * size:
        return f"only {followup.cached_tokens or 0} of {size} tokens were cached on the destination afterwards"
    return None
