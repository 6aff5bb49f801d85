"""Options of the routing core."""

import re
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal

from warmturn.common.errors import UsageError, flag_name, given_or, require, require_not_negative, require_positive

if TYPE_CHECKING:
    from warmturn.routing.policies.base import Policy

DEFAULT_DIRECT_MAX_UNCACHED_TOKENS = 2048

# The flags of one mechanism.
_KVCACHE = "kvcache_"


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
    """None stands for a flag that was not given, so that a fleet file or the engine can decide it."""

    mechanism: tuple[str, ...] = ()
    """pd-disaggregation, pd-colo or kvcache-centric (the default).
    `benchmark-live` takes several, and runs all three unless told."""
    policy: str | None = None
    """cost (unless told), default (round robin), sticky, kv-aware, cache-aware, lmetric, dynamo-kv, least-ttft,
    or module:Class for one of your own."""
    policy_weights: str | None = None
    """Other values for the policy's constants, such as `load-gap=8,least-match=0.5`."""
    kvcache_direct_max_uncached_tokens: int | None = None
    """Skip the prefill worker when no more than this is uncached. Defaults to 2048 times --length-scale,
    and `cost` prices instead."""
    kvcache_admission_mode: Literal["router", "worker"] | None = None
    """Judge room on a decode worker from the router's own picture (the default), or ask it before each turn."""
    kvcache_seed_max_resident_tokens: int | None = None
    """Do not seed when the prompt and the output asked for exceed this."""
    kvcache_seed_max_output_tokens: int | None = None
    """Do not seed when the output asked for exceeds this."""
    kvcache_seed_min_turn_id: int | None = None
    """Do not seed before this turn. Defaults to 1."""
    kvcache_seed_only_multiturn_sessions: bool | None = None
    """An oracle for ablations, which needs the trace: do not seed a session that has one turn."""
    kvcache_seed_max_inflight_decode: int | None = None
    """Do not seed onto a worker with more requests in flight. Negative is off. Defaults to 3, or to off for `cost`."""
    kvcache_seed_max_decode_transfer_queue_reqs: int | None = None
    """With worker admission: do not seed onto a worker whose transfer queue is longer. Negative is off."""
    kvcache_direct_max_decode_transfer_queue_reqs: int | None = None
    """With worker admission: no direct append on a worker whose transfer queue is longer. Negative is off."""
    kvcache_prefill_backup_policy: Literal["release-after-transfer", "capacity-backup"] | None = None
    """After a seed, the prefill worker evicts its copy first (the default where it can), or keeps it like any other."""
    kvcache_prefill_priority_eviction: bool | None = None
    """Give seeded prefixes a lower eviction priority on the prefill worker."""
    kvcache_prefill_direct_priority: int | None = None
    """That priority. Defaults to -100."""
    kvcache_prefill_normal_priority: int | None = None
    """The priority of the other prefixes. Defaults to 100."""
    enable_backpressure: bool | None = None
    """Hold a turn back for as long as its saturated worker recommends."""
    backpressure_max_pause_s: float | None = None
    """The longest that a turn is held back. Defaults to 2."""

    def __post_init__(self) -> None:
        require_not_negative(
            self,
            "kvcache_direct_max_uncached_tokens",
            "kvcache_seed_max_resident_tokens",
            "kvcache_seed_max_output_tokens",
            "backpressure_max_pause_s",
        )
        require_positive(self, "kvcache_seed_min_turn_id")
        if self.policy or self.policy_weights:
            self.new_policy()
        may_seed = Mechanism.KVCACHE_CENTRIC in (self.mechanisms() or list(Mechanism))
        for name, value in self.given().items():
            flag = flag_name(name)
            require(may_seed or not name.startswith(_KVCACHE), f"{flag} applies only to kvcache-centric")
            if name.endswith("_transfer_queue_reqs"):
                require(value < 0 or self.asks_for_admission, f"{flag} needs --kvcache-admission-mode worker")
            if name.endswith("_priority"):
                needed = "--kvcache-prefill-priority-eviction"
                require(bool(self.kvcache_prefill_priority_eviction), f"{flag} needs {needed}")
                require(abs(value) < 2**63, f"{flag} must fit in 64 bits")
        require(
            self.backpressure_max_pause_s is None or bool(self.enable_backpressure),
            "--backpressure-max-pause-s needs --enable-backpressure",
        )

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value not in (None, ())}

    def mechanisms(self) -> list[Mechanism]:
        return list(dict.fromkeys(map(Mechanism.parse, self.mechanism)))

    def only_mechanism(self) -> Mechanism:
        named = self.mechanisms()
        if len(named) > 1:
            raise UsageError("a router runs one --mechanism; only benchmark-live compares several")
        return named[0] if named else Mechanism.KVCACHE_CENTRIC

    @property
    def policy_name(self) -> str:
        return self.policy or "cost"

    @property
    def prices_prefills(self) -> bool:
        return self.policy_name == "cost" and self.kvcache_direct_max_uncached_tokens is None

    def new_policy(self) -> "Policy":
        # It brings NumPy, which would double the time that `--help` takes.
        from warmturn.routing.policies.catalogue import make_policy

        weights = {}
        for pair in filter(None, re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", self.policy_weights or ""))):
            found = re.fullmatch(r"([\w-]+)=(\d{1,12}(?:\.\d*)?|\.\d+)", pair)
            if found is None:
                raise UsageError(f"--policy-weights takes name=number, with no number below 0, not {pair!r}")
            weights[found[1].lower().replace("-", "_")] = float(found[2])
        return make_policy(self.policy_name, weights)

    @property
    def asks_for_admission(self) -> bool:
        return self.kvcache_admission_mode == "worker"

    @property
    def longest_pause_s(self) -> float:
        return given_or(self.backpressure_max_pause_s, 2.0) if self.enable_backpressure else 0.0

    def direct_max_uncached_tokens(self, length_scale: float = 1.0) -> int:
        usual = round(DEFAULT_DIRECT_MAX_UNCACHED_TOKENS * length_scale)
        return given_or(self.kvcache_direct_max_uncached_tokens, usual)

    def resolved(self, mechanism: Mechanism, length_scale: float = 1.0) -> "RoutingSettings":
        """For one router, in front of a workload whose lengths are scaled."""
        threshold = None if self.prices_prefills else self.direct_max_uncached_tokens(length_scale)
        filled = replace(self, mechanism=(), policy=self.policy_name, kvcache_direct_max_uncached_tokens=threshold)
        return filled.for_mechanisms([mechanism])

    def for_mechanisms(self, mechanisms: list[Mechanism]) -> "RoutingSettings":
        """Without what does not apply to them."""
        given: dict[str, Any] = self.given() | {"mechanism": tuple(each.value for each in mechanisms)}
        seeds = Mechanism.KVCACHE_CENTRIC in mechanisms
        return RoutingSettings(**{name: given[name] for name in given if seeds or not name.startswith(_KVCACHE)})

    def without_oracle(self) -> "RoutingSettings":
        """The replayer plays that part."""
        return replace(self, kvcache_seed_only_multiturn_sessions=None)

    def require_no_oracle(self) -> None:
        require(
            not self.kvcache_seed_only_multiturn_sessions,
            "--kvcache-seed-only-multiturn-sessions needs a trace, so it is not for route or serve",
        )

    def require_honoured_by(self, engine: str | None) -> None:
        require(
            self.kvcache_prefill_backup_policy != "release-after-transfer" or engine not in ("vllm", "sglang"),
            f"--kvcache-prefill-backup-policy release-after-transfer: {engine} cannot be told to let a prefix go",
        )
        require(
            not self.kvcache_prefill_priority_eviction or engine != "vllm",
            "--kvcache-prefill-priority-eviction: vllm evicts by age alone",
        )
