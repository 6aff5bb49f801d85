"""Running a probe: on the servers named or on workers started for it, with its result and page written at the end."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from warmturn.common.errors import UsageError, flag_name, require
from warmturn.common.files import prepare_to_write, require_other_files, write_json
from warmturn.fleet.commands import launchable
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import FleetSettings
from warmturn.fleet.supervisor import Supervisor
from warmturn.fleet.topology import Topology, reserve
from warmturn.measure.client import Client
from warmturn.measure.servers import describe_server
from warmturn.probes.eviction import EvictionProbe, tight_cache_tokens
from warmturn.probes.interference import InterferenceProbe
from warmturn.probes.results import EvictionResult, ProbeResult
from warmturn.probes.settings import EvictionSettings, InterferenceSettings, TransferSettings
from warmturn.probes.target import Target
from warmturn.probes.transfer import TransferProbe
from warmturn.report.page import write_page
from warmturn.report.progress import progress, waiting
from warmturn.routing.settings import Mechanism
from warmturn.runs.lifetime import new_run_folder
from warmturn.runs.reporting import SWEEP_FILE, load_probe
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
class ProbeRunner:
    model: ModelSettings
    timeout_s: float
    api_key: str | None

    async def transfer(self, settings: TransferSettings) -> ProbeOutput:
        urls = settings.urls()
        self._check_model_options(is_started_here=urls is None)
        require(bool(urls) or not (settings.src_bp or settings.dst_bp), "--src-bp and --dst-bp need running servers")
        require(bool(urls) or settings.form != "concurrent", "built-in workers do not speak SGLang's concurrent form")
        path = _result_path(settings.out, "transfer.json")
        async with self._fleet(None if urls else FleetSettings(), path) as topology, self._client() as client:
            if topology:
                source, destination = topology.seats
                urls = source.url, destination.url
                # The destination has no bootstrap port, but answers the same query on its own.
                settings = replace(settings, src_bp=source.bootstrap_port, dst_bp=destination.port)
            targets = [Target(client, await describe_server(client, url)) for url in urls or ()]
            probe = TransferProbe(targets[0], targets[1], settings, self._given_model_path())
            return await _record(probe, "hand-offs", path)

    async def interference(self, settings: InterferenceSettings) -> ProbeOutput:
        urls = list(filter(None, (settings.decode_endpoint, settings.prefill_endpoint)))
        self._check_model_options(is_started_here=not urls, takes_model_path=False)
        path = _result_path(settings.out_dir and settings.out_dir / SWEEP_FILE, SWEEP_FILE)
        fleet = FleetSettings(direct_workers=1 + ("different" in settings.variant_names()))
        async with self._fleet(None if urls else fleet, path) as topology, self._client() as client:
            urls = [seat.url for seat in topology.seats] if topology else urls
            targets = [Target(client, await describe_server(client, url, settings.model)) for url in urls]
            probe = InterferenceProbe(targets[0], targets[1] if targets[1:] else None, settings, path.parent)
            return await _record(probe, "cells", path, path.with_name("report.html"))

    async def eviction(self, settings: EvictionSettings) -> ProbeOutput:
        self._check_model_options(is_started_here=settings.base_url is None)
        baseline = load_probe(settings.baseline) if settings.baseline else None
        if baseline is not None and not isinstance(baseline, EvictionResult):
            raise UsageError("--baseline is another probe's result")
        require(baseline is None or baseline.label != settings.label, "give this run another --label than --baseline's")
        path = _result_path(settings.output, "eviction.json")
        require_other_files(path, settings.baseline)
        tight = ""
        if not (self.model.kv_cache_bytes or settings.base_url):
            tight = (
                f"--max-cache-tokens={tight_cache_tokens(settings, self.model.model_path, _element_bytes(self.model))}"
            )
        fleet = None if settings.base_url else FleetSettings(direct_workers=1, extra_server_args=tight)
        async with self._fleet(fleet, path) as topology, self._client() as client:
            url = topology.seats[0].url if topology else settings.base_url or ""
            server = await describe_server(client, url, None if topology else self._given_model_path())
            probe = EvictionProbe(Target(client, server), settings)
            if baseline:
                differing = [
                    flag_name(name) for name, value in probe.config().items() if baseline.config.get(name) != value
                ]
                require(not differing, f"--baseline was run with another {' and '.join(differing)}")
                require(
                    baseline.simulated == (server.engine == "timed"), "only one of the two runs is on timed workers"
                )
            return await _record(probe, "requests", path, baseline=baseline)

    def _client(self) -> Client:
        return Client(self.timeout_s, api_key=self.api_key)

    def _given_model_path(self) -> str | None:
        return None if self.model.model_path == ModelSettings().model_path else self.model.model_path

    def _check_model_options(self, is_started_here: bool, takes_model_path: bool = True) -> None:
        if is_started_here:
            self.model.require_installed()
            return
        allowed = ModelSettings(model_path=self.model.model_path) if takes_model_path else ModelSettings()
        require(self.model == allowed, "the model options apply only to workers that the probe starts itself")

    @asynccontextmanager
    async def _fleet(self, fleet: FleetSettings | None, result_path: Path) -> AsyncIterator[Topology | None]:
        if fleet is None:
            yield None
            return
        async with own_fleet(fleet, self.model, result_path) as topology:
            yield topology


@asynccontextmanager
async def own_fleet(fleet: FleetSettings, model: ModelSettings, result_path: Path) -> AsyncIterator[Topology]:
    """Workers on free ports, with their logs beside the result."""
    topology = reserve(Fleet(hosts=(fleet,), model=model), Mechanism.KVCACHE_CENTRIC, pick_free_ports=True)
    with Supervisor(result_path.with_name(f"{result_path.stem}.logs")) as supervisor:
        with waiting(f"Starting {len(topology.seats)} worker(s)"):
            await supervisor.start(launchable(topology, topology.seats), _START_TIMEOUT_S)
        yield topology


def _element_bytes(model: ModelSettings) -> int:
    """On a CPU `auto` may be either. The wider gives the tighter cache."""
    return ELEMENT_BYTES.get(model.dtype, 2 if model.engine == "timed" or model.device.startswith("cuda") else 4)


def _result_path(given: Path | None, usual_name: str) -> Path:
    path = given or new_run_folder(_OUTPUT_ROOT) / usual_name
    require(path.suffix != ".html", f"{path} is where the page goes: name a .json file")
    prepare_to_write(path)
    return path


async def _record(
    probe: TransferProbe | InterferenceProbe | EvictionProbe,
    unit: str,
    path: Path,
    page: Path | None = None,
    baseline: ProbeResult | None = None,
) -> ProbeOutput:
    """A sweep that is interrupted keeps the rows or cells that it has."""
    try:
        with progress("probe", probe.step_count, unit) as on_step:
            await probe.run(on_step)
    finally:
        if result := probe.result():
            write_json(path, result)
    assert result is not None
    probed = ProbeOutput([baseline, result] if baseline else [result], path, page or path.with_suffix(".html"))
    write_page([], probed.results, probed.page)
    return probed
