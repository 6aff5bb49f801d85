"""One way to lay out a fleet: its mechanism, its policy, and the count and size of each role's workers."""

import math
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace


class FleetLayout(Struct, frozen=True, kw_only=True):
    mechanism: str
    policy: str
    prefill_workers: int
    decode_workers: int
    direct_workers: int
    prefill_tp_size: int = 1
    decode_tp_size: int = 1
    direct_tp_size: int = 1
    # What the search added to the servers' arguments. The TP size is then that of each data-parallel rank.
    prefill_dp_size: int = 1
    decode_dp_size: int = 1
    direct_dp_size: int = 1
    has_expert_parallel: bool = False
    # Where the search chose one.
    kvcache_direct_max_uncached_tokens: int | None = None

    def workers(self, role: str) -> int:
        count: int = getattr(self, f"{role}_workers")
        return count

    def tp_size(self, role: str) -> int:
        size: int = getattr(self, f"{role}_tp_size")
        return size

    def dp_size(self, role: str) -> int:
        size: int = getattr(self, f"{role}_dp_size")
        return size

    @property
    def answerers(self) -> int:
        """The workers that write answers."""
        return self.decode_workers + self.direct_workers

    def resized(self, answerers: int) -> "FleetLayout":
        """Returns the layout in the same proportions, rounded up."""
        return replace(
            self,
            prefill_workers=math.ceil(self.prefill_workers * answerers / self.answerers),
            decode_workers=math.ceil(self.decode_workers * answerers / self.answerers),
            direct_workers=math.ceil(self.direct_workers * answerers / self.answerers),
        )

    @property
    def in_words(self) -> str:
        name = f"{self.mechanism}, {self.policy}, {self.workers_in_words}"
        threshold = self.kvcache_direct_max_uncached_tokens
        return f"{name}, P past {threshold}" if threshold else name

    @property
    def workers_in_words(self) -> str:
        """Such as `2P TP2 + 4D`. Roles that come out alike are added up."""
        counts = Counter[str]()
        for role, short_name in (("prefill", "P"), ("decode", "D"), ("direct", " direct")):
            kind = " direct" if self.mechanism == "pd-colo" else short_name
            if self.dp_size(role) > 1:
                kind += f" DP{self.dp_size(role)}"
            if self.tp_size(role) > 1:
                kind += f" TP{self.tp_size(role)}"
            if self.has_expert_parallel and self.dp_size(role) * self.tp_size(role) > 1:
                kind += " EP"
            counts[kind] += self.workers(role)
        return " + ".join(f"{count}{kind}" for kind, count in counts.items() if count)
