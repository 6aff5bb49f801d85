"""One replay, written down as it goes. An interrupted one keeps its records, and a summary marked partial."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from warmturn.common.files import write_json
from warmturn.measure.records import Record, Run, summary_path
from warmturn.measure.replay import Replay
from warmturn.measure.servers import Server
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.summary import summarise
from warmturn.measure.workload import Workload
from warmturn.report.progress import replay_progress


@dataclass(frozen=True, kw_only=True)
class Recording:
    label: str
    output: Path
    workload: Workload
    load: LoadSettings
    targets: TargetSettings
    request_timeout_s: float
    # Decides the filler tokens. Runs with different salts share no prefix.
    salt: int
    # Whatever else made the run, for the summary.
    settings: dict[str, Any]

    async def play(self, server: Server) -> Run:
        records: list[Record] = []
        request_count = len(self.workload.trace.requests)
        self.output.parent.mkdir(parents=True, exist_ok=True)
        with self.output.open("wb", buffering=0) as lines, replay_progress(self.label, request_count) as show:
            # One left by an earlier run would describe other records.
            summary_path(self.output).unlink(missing_ok=True)

            def keep(record: Record) -> None:
                lines.write(msgspec.json.encode(record) + b"\n")
                records.append(record)
                show(record)

            try:
                async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
                    await Replay(self.workload, server, self.load, self.request_timeout_s, self.salt, keep).run(http)
            except* OSError as failures:
                raise failures.exceptions[0] from None
            finally:
                summary = summarise(
                    records,
                    label=self.label,
                    partial=len(records) < request_count,
                    targets=self.targets,
                    workers=server.workers,
                    settings=self._all_settings(server),
                )
                write_json(summary_path(self.output), summary)
        return Run(summary, records)

    def _all_settings(self, server: Server) -> dict[str, Any]:
        pacing = self.workload.pacing
        resolved = {
            "model": server.model.id,
            "length_scale": self.workload.length_scale,
            "time_scale": pacing.time_scale,
            "timing": "think" if pacing.uses_think_time else "recorded",
            "salt": self.salt,
        }
        settings = self.settings | asdict(self.load) | asdict(self.targets) | resolved
        return {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}
