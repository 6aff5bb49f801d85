"""A cost profile from workers that run, or from a built-in one that is started for it."""

import math
import statistics
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from warmturn.common.errors import UsageError, flag_name, given_or, require
from warmturn.common.files import fresh_path, prepare_to_write, require_other_files, write_json
from warmturn.common.flags import refuse_all_but
from warmturn.cost.fit import cross_validate, fit_step_times, predict_s
from warmturn.cost.profile import USUAL_HOST_BYTES_PER_S, CostProfile, Point
from warmturn.engine.limits import STATES_PER_REQUEST
from warmturn.fleet.file import UNNAMED_HARDWARE
from warmturn.fleet.settings import FleetSettings
from warmturn.jobs.probing.probes import given_dtype, given_model_path, own_fleet
from warmturn.jobs.probing.settings import CalibrateSettings
from warmturn.jobs.reporting import load_probe
from warmturn.probes.connecting import connect
from warmturn.probes.facts import TYPES, WorkerFacts, first_difference
from warmturn.probes.results import TransferResult, TransferSize
from warmturn.probes.target import Target
from warmturn.probes.timings import TimingProbe
from warmturn.probes.transfer import fit_link
from warmturn.probes.worker_setup import WorkerSetup, setup_of
from warmturn.report.progress import progress
from warmturn.wire.info import StepTimes
from warmturn.worker.settings import BLOCK_TOKENS, ModelSettings

_DEFAULT_OUTPUT = Path("calibration.json")
_LEAST_POINTS = 8
_EXPECTED_POINTS = 45
_REPORTED_IN_DEV_MODE = {"tp_size": "TP size", "max_step_tokens": "chunk size", "dtype": "data type"}


@dataclass(frozen=True)
class Calibration:
    settings: CalibrateSettings
    model: ModelSettings
    api_key: str | None

    async def run(self) -> tuple[CostProfile, Path]:
        settings = self.settings
        self._check_model_options()
        transfer = _load_transfer(settings.transfer) if settings.transfer else None
        require_other_files(self._output(), settings.transfer)
        prepare_to_write(self._output())
        async with AsyncExitStack() as stack:
            targets = [await stack.enter_async_context(connect(url, self.api_key)) for url in settings.url or ()]
            targets = targets or [await self._start_worker(stack)]
            for target in targets:
                self._settle_facts(target)
            setup = setup_of(targets, given_model_path(self.model) if settings.url else None)
            if transfer:
                _require_same_workers(transfer, targets[0], setup)
            probes = await self._measure(targets, setup)
        profile = self._fit(targets[0], setup, probes)
        if transfer:
            profile = _with_link(profile, transfer)
        # Chosen again, since another calibration may have taken the default name meanwhile.
        output = self._output()
        write_json(output, profile)
        return profile, output

    def _output(self) -> Path:
        return self.settings.output or fresh_path(_DEFAULT_OUTPUT)

    def _check_model_options(self) -> None:
        settings = self.settings
        if settings.url:
            reason = "does not go with --url, where the only model options are --model-path and --dtype: leave it out"
            refuse_all_but(self.model, ["model_path", "dtype"], reason)
            return
        self.model.require_installed()
        require(
            settings.tp_size in (None, 1),
            "--tp-size describes a worker at --url; built-in ones have one rank: leave it out",
        )
        require(
            not settings.quantization,
            "--quantization describes a worker at --url; built-in ones have none: leave it out",
        )

    async def _start_worker(self, stack: AsyncExitStack) -> Target:
        step_tokens = self.settings.max_step_tokens
        arguments = f"--max-step-tokens={step_tokens}" if step_tokens else ""
        fleet = FleetSettings(direct_workers=1, extra_server_args=arguments)
        own = await stack.enter_async_context(own_fleet(fleet, self.model, self._output()))
        return await stack.enter_async_context(connect(own.workers[0].url, own.key))

    def _settle_facts(self, target: Target) -> None:
        settings = self.settings
        if unmodelled := target.description.unmodelled:
            raise UsageError(f"{target.url} runs with {unmodelled[0]}, which no profile describes: start it without")
        target.take_flags(
            tp_size=settings.tp_size,
            max_step_tokens=settings.max_step_tokens,
            dtype=given_dtype(self.model),
            quantization=settings.quantization,
        )
        missing = [name for name in _REPORTED_IN_DEV_MODE if getattr(target.facts, name) is None]
        if not missing:
            return
        subjects = ", ".join(_REPORTED_IN_DEV_MODE[name] for name in missing)
        mend = f"give {' and '.join(map(flag_name, missing))}"
        if target.facts.engine == "vllm":
            mend = (
                "start it with VLLM_SERVER_DEV_MODE=1 and --enable-prompt-tokens-details, "
                f"or {mend} (and --quantization, if it has one)"
            )
        raise UsageError(f"{target.url} does not report its {subjects}: {mend}")

    async def _measure(self, targets: list[Target], setup: WorkerSetup) -> list[TimingProbe]:
        for target in targets:
            await target.require_reported_hits()
        with progress("calibrate", _EXPECTED_POINTS * len(targets), "points") as on_step:
            probes = [
                TimingProbe(
                    target,
                    setup.capacity_tokens,
                    setup.max_step_tokens,
                    self.settings.longest_s,
                    lambda: on_step(False),
                )
                for target in targets
            ]
            for probe in probes:
                await probe.run()
        return probes

    def _fit(self, target: Target, setup: WorkerSetup, probes: list[TimingProbe]) -> CostProfile:
        points = [point for probe in probes for point in probe.points]
        require(
            len(points) >= _LEAST_POINTS, f"only {len(points)} points were measured: raise --longest-s, or the cache"
        )
        require(
            any(point.kind == "decode" for point in points),
            f"{target.url} sends each answer in one piece: start it with --stream-interval 1, behind no proxy",
        )
        facts = target.facts
        step_tokens = setup.max_step_tokens
        estimate = _scheduled_as(facts, _nearest(setup.estimates, points, step_tokens))
        times = fit_step_times(estimate, points, step_tokens)
        echo_s = statistics.mean(probe.per_echoed_token_s for probe in probes)
        has_long_blocks = probes[0].block_tokens > BLOCK_TOKENS and not target.profile
        kv_bytes = setup.capacity_tokens * setup.kv_bytes_per_token * setup.kv_copies
        return CostProfile(
            model=setup.model_path if self.settings.url else self.model.model_path,
            hardware=facts.hardware or f"{UNNAMED_HARDWARE} {facts.engine} does not name",
            origin="fitted to a timed worker" if facts.engine == "timed" else f"measured on {facts.engine}",
            engine=facts.engine,
            types=setup.types,
            is_eager=bool(facts.is_eager),
            tp_size=setup.tp_size,
            step_times=replace(times, echo_share=min(1.0, echo_s / times.per_prompt_token_s)),
            max_step_tokens=step_tokens,
            block_tokens=probes[0].block_tokens if has_long_blocks else None,
            context_tokens=setup.context_tokens,
            kv_bytes_per_token=setup.kv_bytes_per_token,
            kv_copies=setup.kv_copies,
            state_bytes=setup.state_bytes,
            cache_bytes=kv_bytes + STATES_PER_REQUEST * setup.state_bytes,
            host_bytes_per_s=setup.tp_size * USUAL_HOST_BYTES_PER_S,
            points=cross_validate(estimate, points, step_tokens),
        )


def _load_transfer(path: Path) -> TransferResult:
    result = load_probe(path)
    if not isinstance(result, TransferResult) or result.fit is None or not result.servers:
        raise UsageError(
            f"--transfer {path} is no result of `probe transfer` with a fitted line: run that with several --sizes"
        )
    require(not result.failed, f"{path} has {result.failed} failed hand-offs: run `probe transfer` again")
    return result


def _with_link(profile: CostProfile, transfer: TransferResult) -> CostProfile:
    """The link gets only what a pull adds to a request, since a simulation counts the rest from the step times."""

    def without_pull_s(size: TransferSize) -> float:
        hit = Point(kind="prefill", cached_tokens=size.input_tokens - 1, measured_s=0)
        return size.followup_s_p50 or predict_s(profile.step_times, hit, profile.max_step_tokens)

    fit = fit_link(transfer.summary, profile.kv_bytes_per_token, without_pull_s)
    if fit is None:
        raise UsageError("in --transfer a larger pull takes no longer: run `probe transfer` with larger --sizes")
    rate = fit.tokens_per_s * profile.kv_bytes_per_token
    return replace(profile, link_latency_s=fit.latency_s, link_bytes_per_s=rate, is_link_measured=True)


def _require_same_workers(transfer: TransferResult, target: Target, setup: WorkerSetup) -> None:
    """The two ends of a link may have different cards or TP sizes, so one of them must be like this worker."""
    aspects = ("engine", "device", "TP size", *TYPES)
    differences = [first_difference(end, target.facts, aspects) for end in transfer.server_facts()]
    require(
        None in differences,
        f"--transfer and {target.url} differ in their {differences[0]}: run `probe transfer` on such workers",
    )
    require(
        transfer.kv_bytes_per_token in (None, setup.kv_bytes_per_token),
        f"--transfer moved {transfer.kv_bytes_per_token} bytes a token, "
        f"and {target.url} keeps {setup.kv_bytes_per_token}: run `probe transfer` on such workers",
    )


def _nearest(estimates: list[StepTimes], points: list[Point], step_tokens: int) -> StepTimes:
    def distance(times: StepTimes) -> float:
        return sum(abs(math.log(predict_s(times, point, step_tokens) / point.measured_s)) for point in points)

    return min(estimates, key=distance)


def _scheduled_as(facts: WorkerFacts, estimate: StepTimes) -> StepTimes:
    """Times cannot tell async scheduling from a slow host. Unreported, it is the default on such a device."""
    is_default = facts.engine in ("vllm", "sglang") and estimate.has_async_scheduling
    return replace(estimate, has_async_scheduling=given_or(facts.has_async_scheduling, is_default))
