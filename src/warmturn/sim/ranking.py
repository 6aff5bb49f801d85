"""What `plan` finds, as it is written to a file."""

from collections import Counter
from typing import Any, Literal

from msgspec import Struct

from warmturn.sim.capacity import Trial

FORMAT_VERSION = 1


class Layout(Struct, frozen=True, kw_only=True):
    mechanism: str
    policy: str
    prefill_workers: int
    decode_workers: int
    direct_workers: int
    prefill_tp_size: int = 1
    decode_tp_size: int = 1
    direct_tp_size: int = 1
    # Where the search chose one.
    kvcache_direct_max_uncached_tokens: int | None = None

    @property
    def workers_in_words(self) -> str:
        roles = (
            (self.prefill_workers, "P", self.prefill_tp_size),
            (self.decode_workers, "D", self.decode_tp_size),
            (self.direct_workers, " direct", self.direct_tp_size),
        )
        counts = Counter[str]()
        for count, role, tp_size in roles:
            counts[(" direct" if self.mechanism == "pd-colo" else role) + f" TP{tp_size}" * (tp_size > 1)] += count
        return " + ".join(f"{count}{kind}" for kind, count in counts.items() if count)


class Ranked(Layout, frozen=True, kw_only=True):
    sessions_per_hour: float
    # For each seed, if it was confirmed. Otherwise its one short run is scaled as the leaders' were.
    by_seed: list[float]
    ties_with_winner: bool
    # What made most turns miss at the first load that it did not sustain.
    binds: str | None
    # Of its first seed.
    trials: list[Trial]


class Ranking(Struct, frozen=True, kw_only=True):
    format: Literal["warmturn-plan"] = "warmturn-plan"
    format_version: int = FORMAT_VERSION
    simulated: bool = True
    candidates: list[Ranked]
    # Layouts that the estimate ruled out.
    pruned: int
    # In the trace, as longer than the winner's context.
    skipped_share: float
    settings: dict[str, Any]
    versions: dict[str, str]
