"""Options of `simulate` and `sweep`."""

import csv
from dataclasses import dataclass
from pathlib import Path

from warmturn.common.errors import require, require_positive


@dataclass(frozen=True, kw_only=True)
class SimulateSettings:
    trace: Path | None = None
    """A file or folder in any format that `profile` reads. Defaults to generated agent sessions."""
    output: Path | None = None
    """The file for the records, one JSON line for each request. The summary goes to this path plus .summary.json."""
    label: str | None = None
    """What reports call this run. Defaults to the mechanism and the policy."""
    cold_start: bool = False
    """Sessions that are under way compute their history in the warm-up, as in `replay`. Otherwise it takes no time."""


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    vary: tuple[str, ...] = ()
    """A flag of `simulate` and its values, such as session-rate=60,120,240. Every combination is run."""
    seeds: int | None = None
    """Run each combination on so many seeds, from --seed on. Defaults to 3."""
    jobs: int | None = None
    """How many processes simulate. Defaults to one for each core."""
    output_root: Path = Path("outputs/sweep")
    """Each sweep gets a folder in here."""

    def __post_init__(self) -> None:
        require_positive(self, "seeds", "jobs")

    def values(self) -> dict[str, list[str | None]]:
        """By flag. Quotes keep a value with commas whole, and an empty one leaves the flag out."""
        values: dict[str, list[str | None]] = {}
        for typed in self.vary:
            name, _, listed = typed.partition("=")
            require(
                bool(name and listed.strip()) and listed.isprintable() and len(listed) < csv.field_size_limit(),
                f"--vary takes a flag and its values, such as session-rate=60,120, not {typed[:100]!r}",
            )
            row = next(csv.reader([listed], skipinitialspace=True))
            values.setdefault(name, []).extend(each.strip() or None for each in row)
        return values
