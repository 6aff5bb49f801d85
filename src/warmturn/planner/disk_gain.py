"""What a disk tier gains for a plan's winner."""

from dataclasses import replace

from warmturn.common.errors import UsageError
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import EngineSettings
from warmturn.modelling.fleet_model import model_fleet
from warmturn.plan_formats.ranking import DiskGain, Ranked
from warmturn.planner.layouts import fleet_of
from warmturn.planner.ranker import Ranker
from warmturn.report.progress import note
from warmturn.routing.config import Mechanism

# One NVMe drive for each worker.
TRIED_DISK_BYTES = 4 * 10**12
# Only where the search starts.
_GUESSED_GAIN = 1.2


def disk_gain(fleet: Fleet, winner: Ranked, ranker: Ranker) -> DiskGain | None:
    """The winner is held for a day again: without the tier if it was planned with one, and otherwise with one."""
    if not fleet.has_plugin or not winner.day_trials or not winner.sessions_per_hour:
        return None
    is_planned = fleet.engine.disk_bytes > 0
    engine = replace(
        fleet.engine,
        kv_plugin=True,
        disk_cache_bytes=None if is_planned else str(TRIED_DISK_BYTES),
        disk_cache_path=EngineSettings.disk_cache_path,
    )
    planned = ranker.fleets[winner.layout]
    try:
        other = model_fleet(
            fleet_of(replace(fleet, engine=engine), winner),
            Mechanism(winner.mechanism),
            planned.block_tokens,
            ranker.test.load.length_scale or 1.0,
        )
    except UsageError as error:
        note(f"A disk tier of {TRIED_DISK_BYTES / 1e12:g}TB was not tried: {error}.")
        return None
    rate = winner.sessions_per_hour
    if is_planned:
        with_disk = rate
        without_disk = ranker.held_for_a_day("without the disk tier", other, rate / _GUESSED_GAIN).sessions_per_hour
    else:
        with_disk = ranker.held_for_a_day("with a disk tier", other, rate * _GUESSED_GAIN).sessions_per_hour
        without_disk = rate
    return DiskGain(
        disk_cache_bytes=fleet.engine.disk_bytes or engine.disk_bytes,
        disk_gb_per_s=planned.workers[0].disk_bytes_per_s / 1e9,
        is_planned=is_planned,
        with_disk=with_disk,
        without_disk=without_disk,
    )
