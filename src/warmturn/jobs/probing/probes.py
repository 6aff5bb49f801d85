"""Running a probe: on the servers named or on workers started for it, with its result and page written at the end."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from warmturn.common.errors import UsageError, flag_name, require
from warmturn.common.files import require_other_files
from warmturn.common.flags import refuse_all_but
from warmturn.common.units import counted
from warmturn.fleet.commands import commands_to_start
from warmturn.fleet.keys import made_up_key
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import FleetSettings
from warmturn.fleet.supervisor import Supervisor
from warmturn.fleet.topology import PlacedWorker, reserved_topology
from warmturn.gateway.settings import Keys
from warmturn.jobs.lifetime import new_run_folder
from warmturn.jobs.probing.files import ResultFile, SweepFolder
from warmturn.jobs.reporting import load_probe
from warmturn.probes.connecting import connect
from warmturn.probes.eviction import EvictionProbe, tight_cache_tokens
from warmturn.probes.interference import InterferenceProbe
from warmturn.probes.results import EvictionResult, ProbeResult
from warmturn.probes.settings import EvictionSettings, InterferenceSettings, TransferSettings
from warmturn.probes.target import Target
from warmturn.probes.transfer import TransferProbe
from warmturn.report.page import write_page
from warmturn.report.progress import progress, waiting
from warmturn.routing.config import Mechanism
from warmturn.worker.page_layout import ELEMENT_BYTES
from warmturn.worker.settings import ModelSettings

_OUTPUT_ROOT = Path("outputs/probes")
_START_TIMEOUT_S = 1200.0


@dataclass(frozen=True)
class ProbeOutput:
    """The new result comes last, after any that it is compared with."""

    results: list[ProbeResult]
    path: Path
    page: Path


@dataclass(frozen=True)
class OwnFleet:
    workers: Sequence[PlacedWorker]
    # Nobody else has reason to call them, so they always demand one.
    key: str = field(repr=False)


@dataclass(frozen=True)
class ProbeRunner:
    model: ModelSettings
    timeout_s: float
    api_key: str | None

    async def transfer(self, settings: TransferSettings) -> ProbeOutput:
        urls = settings.urls()
        self._check_model_options(is_started_here=urls is None, allowed=("model_path", "dtype"))
        require(
            bool(urls) or not (settings.src_bp or settings.dst_bp),
            "--src-bp and --dst-bp need running servers: give --src-port and --dst-port",
        )
        require(
            bool(urls) or settings.form != "concurrent",
            "--form concurrent is SGLang's: leave it out for built-in workers",
        )
        files = ResultFile(settings.out or new_run_folder(_OUTPUT_ROOT) / "transfer.json")
        model_path = given_model_path(self.model) if urls else None
        key = self.api_key
        async with AsyncExitStack() as stack:
            if urls is None:
                own = await stack.enter_async_context(own_fleet(FleetSettings(), self.model, files.path))
                urls = own.workers[0].url, own.workers[1].url
                key = own.key
                settings = replace(settings, src_bp=own.workers[0].bootstrap_port)
            source, destination = await self._connect(stack, urls, key)
            for target in (source, destination):
                target.take_flags(dtype=given_dtype(self.model))
            probe = TransferProbe(source, destination, settings, model_path)
            return await _record(probe, probe.run, "hand-offs", files)

    async def interference(self, settings: InterferenceSettings) -> ProbeOutput:
        urls = list(filter(None, (settings.decode_endpoint, settings.prefill_endpoint)))
        self._check_model_options(is_started_here=not urls, allowed=())
        files = SweepFolder(settings.out_dir or new_run_folder(_OUTPUT_ROOT))
        key = self.api_key
        async with AsyncExitStack() as stack:
            if not urls:
                fleet = FleetSettings(direct_workers=2 if "different" in settings.variant_names() else 1)
                own = await stack.enter_async_context(own_fleet(fleet, self.model, files.path))
                urls = [worker.url for worker in own.workers]
                key = own.key
            decoder, *others = await self._connect(stack, urls, key, settings.model)
            prefiller = others[0] if others else None
            is_started_here = settings.decode_endpoint is None
            if is_started_here and prefiller and prefiller.describe().placement == decoder.describe().placement:
                settings = settings.on_one_device()
                prefiller = None
            probe = InterferenceProbe(decoder, prefiller, settings)
            folder = files.open(probe.cell_folders())
            return await _record(probe, lambda on_step: probe.run(on_step, folder), "cells", files)

    async def eviction(self, settings: EvictionSettings) -> ProbeOutput:
        self._check_model_options(is_started_here=settings.base_url is None, allowed=("model_path",))
        baseline = load_probe(settings.baseline) if settings.baseline else None
        if baseline is not None and not isinstance(baseline, EvictionResult):
            raise UsageError("--baseline is another probe's result: name one of `probe eviction`")
        require(baseline is None or baseline.label != settings.label, "give this run another --label than --baseline's")
        files = ResultFile(settings.output or new_run_folder(_OUTPUT_ROOT) / "eviction.json")
        require_other_files(files.path, settings.baseline)
        async with AsyncExitStack() as stack:
            if settings.base_url:
                (target,) = await self._connect(stack, [settings.base_url], self.api_key, given_model_path(self.model))
            else:
                fleet = self._tight_fleet(settings)
                own = await stack.enter_async_context(own_fleet(fleet, self.model, files.path))
                (target,) = await self._connect(stack, [own.workers[0].url], own.key)
            probe = EvictionProbe(target, settings)
            if baseline:
                _require_comparable(baseline, probe, target)
            return await _record(probe, probe.run, "requests", files, baseline)

    def _tight_fleet(self, settings: EvictionSettings) -> FleetSettings:
        if self.model.kv_cache_bytes:
            return FleetSettings(direct_workers=1)
        tokens = tight_cache_tokens(settings, self.model.model_path, _element_bytes(self.model))
        return FleetSettings(direct_workers=1, extra_server_args=f"--max-cache-tokens={tokens}")

    async def _connect(
        self, stack: AsyncExitStack, urls: Sequence[str], key: str | None, model_name: str | None = None
    ) -> list[Target]:
        return [await stack.enter_async_context(connect(url, key, self.timeout_s, model_name)) for url in urls]

    def _check_model_options(self, is_started_here: bool, allowed: Sequence[str]) -> None:
        if is_started_here:
            self.model.require_installed()
            return
        refuse_all_but(self.model, allowed, "applies only to workers that the probe starts itself: leave it out")


def given_model_path(model: ModelSettings) -> str | None:
    return None if model.model_path == ModelSettings.model_path else model.model_path


def given_dtype(model: ModelSettings) -> str | None:
    return None if model.dtype == "auto" else model.dtype


@asynccontextmanager
async def own_fleet(fleet: FleetSettings, model: ModelSettings, result_path: Path) -> AsyncIterator[OwnFleet]:
    """Workers on free ports, with their logs in a new folder beside the result."""
    key = made_up_key()
    topology = reserved_topology(Fleet(hosts=(fleet,), model=model), Mechanism.KVCACHE_CENTRIC, pick_free_ports=True)
    with Supervisor(new_run_folder(result_path.with_name(f"{result_path.stem}.logs"))) as supervisor:
        with waiting(f"Starting {counted(len(topology.workers), 'worker')}"):
            await supervisor.start(
                commands_to_start(topology, topology.workers, Keys(worker_api_key=key)), _START_TIMEOUT_S
            )
        yield OwnFleet(topology.workers, key)


def _element_bytes(model: ModelSettings) -> int:
    """On a CPU `auto` may be either. The wider gives the tighter cache."""
    is_on_gpu = model.engine == "timed" or model.device.startswith("cuda")
    return ELEMENT_BYTES.get(model.dtype, 2 if is_on_gpu else 4)


def _require_comparable(baseline: EvictionResult, probe: EvictionProbe, target: Target) -> None:
    differing = [flag_name(name) for name, value in probe.config().items() if baseline.config.get(name) != value]
    require(not differing, f"--baseline was run with another {' and '.join(differing)}: give the same")
    require(
        baseline.simulated == (target.facts.engine == "timed"),
        "only one of the two runs is on timed workers: name a --baseline of the same --engine",
    )
    difference = baseline.difference_from(target.facts)
    require(
        not difference, f"--baseline and {target.url} differ in their {difference}: name a baseline of a like server"
    )


async def _record(
    probe: TransferProbe | InterferenceProbe | EvictionProbe,
    run: Callable[[Callable[[bool], None]], Awaitable[None]],
    unit: str,
    files: ResultFile | SweepFolder,
    baseline: ProbeResult | None = None,
) -> ProbeOutput:
    try:
        with progress("probe", probe.step_count, unit) as on_step:
            await run(on_step)
    except BaseException:
        if unfinished := probe.result():
            files.keep_unfinished(unfinished)
        raise
    result = probe.result()
    assert result is not None
    files.publish(result)
    results = [baseline, result] if baseline else [result]
    write_page([], results, files.page)
    return ProbeOutput(results, files.path, files.page)
