"""Options of the routing core."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

from warmturn.common.errors import UsageError, require, require_not_negative

DEFAULT_DIRECT_MAX_UNCACHED_TOKENS = 2048

PolicyName = Literal["default", "sticky", "kv-aware"]


class Mechanism(StrEnum):
    """Which routes a turn may take."""

    PD_DISAGGREGATION = "pd-disaggregation"
    PD_COLO = "pd-colo"
    KVCACHE_CENTRIC = "kvcache-centric"

    @classmethod
    def parse(cls, name: str) -> "Mechanism":
        try:
            return _OTHER_NAMES.get(name) or cls(name)
        except ValueError:
            raise UsageError(f"--mechanism must be one of {', '.join(cls)}, not {name!r}") from None


_OTHER_NAMES = {
    "pd-disagg": Mechanism.PD_DISAGGREGATION,
    "pd-hybrid": Mechanism.PD_DISAGGREGATION,
    "baseline-pd-disagg": Mechanism.PD_DISAGGREGATION,
    "direct-d": Mechanism.PD_COLO,
    "colocation": Mechanism.PD_COLO,
    "turn2+-direct-to-d": Mechanism.KVCACHE_CENTRIC,
    "pd-with-d-append": Mechanism.KVCACHE_CENTRIC,
}


@dataclass(frozen=True, kw_only=True)
class RoutingSettings:
    mechanism: tuple[str, ...] = ()
    """pd-disaggregation, pd-colo or kvcache-centric (the default).
    `benchmark-live` takes several, and runs all three unless told."""
    policy: PolicyName = "kv-aware"
    """How workers are chosen: round robin, a session keeps its workers, or cached prefix against load."""
    kvcache_direct_max_uncached_tokens: int | None = None
    """Under kvcache-centric, skip the prefill worker when no more than this is uncached.
    Defaults to 2048, times --length-scale."""

    def __post_init__(self) -> None:
        require_not_negative(self, "kvcache_direct_max_uncached_tokens")
        require(
            self.kvcache_direct_max_uncached_tokens is None
            or Mechanism.KVCACHE_CENTRIC in (self.mechanisms() or list(Mechanism)),
            "--kvcache-direct-max-uncached-tokens applies only to kvcache-centric",
        )
        self.mechanisms()

    def mechanisms(self) -> list[Mechanism]:
        return list(dict.fromkeys(map(Mechanism.parse, self.mechanism)))

    def only_mechanism(self) -> Mechanism:
        named = self.mechanisms()
        if len(named) > 1:
            raise UsageError("a router runs one --mechanism; only benchmark-live compares several")
        return named[0] if named else Mechanism.KVCACHE_CENTRIC

    def direct_max_uncached_tokens(self, length_scale: float = 1.0) -> int:
        given = self.kvcache_direct_max_uncached_tokens
        return round(DEFAULT_DIRECT_MAX_UNCACHED_TOKENS * length_scale) if given is None else given

    def resolved(self, mechanism: Mechanism, length_scale: float) -> "RoutingSettings":
        """For one router, in front of a workload whose lengths are scaled."""
        threshold = self.direct_max_uncached_tokens(length_scale) if mechanism is Mechanism.KVCACHE_CENTRIC else None
        return replace(self, mechanism=(mechanism.value,), kvcache_direct_max_uncached_tokens=threshold)
