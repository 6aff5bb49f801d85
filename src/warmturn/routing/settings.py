"""The routing flags, and the one place that turns them into what the core uses."""

import re
from dataclasses import asdict, dataclass, replace
from math import inf
from typing import TYPE_CHECKING, Any, Literal

from warmturn.common.errors import UsageError, flag_name, given_or, require, require_not_negative, require_positive
from warmturn.common.flags import refuse_given
from warmturn.routing.capabilities import capabilities_of
from warmturn.routing.config import Mechanism, RouterConfig, SeedingConfig

if TYPE_CHECKING:
    from warmturn.routing.policies.base import Policy

DEFAULT_DIRECT_MAX_UNCACHED_TOKENS = 2048

_SEED_MAX_REQUESTS = 3
_SEEDED_PRIORITY = -100
_UNSEEDED_PRIORITY = 100
_MAX_PAUSE_S = 2.0

# What each flag needs to have any effect. Those for prefill workers are for kvcache-centric too.
_FOR_WORKER_ADMISSION = ("kvcache_seed_max_decode_transfer_queue_reqs", "kvcache_direct_max_decode_transfer_queue_reqs")
_FOR_PRIORITY_EVICTION = ("kvcache_prefill_direct_priority", "kvcache_prefill_normal_priority")
_FOR_PREFILL_WORKERS = (
    *_FOR_WORKER_ADMISSION,
    *_FOR_PRIORITY_EVICTION,
    "kvcache_seed_max_resident_tokens",
    "kvcache_seed_max_output_tokens",
    "kvcache_seed_min_turn_id",
    "kvcache_seed_only_multiturn_sessions",
    "kvcache_seed_max_inflight_decode",
    "kvcache_prefill_backup_policy",
    "kvcache_prefill_priority_eviction",
)
_FOR_KVCACHE_CENTRIC = (*_FOR_PREFILL_WORKERS, "kvcache_direct_max_uncached_tokens", "kvcache_admission_mode")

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
    """Where prefills run. `pd-disaggregation`: always on a prefill worker. `pd-colo`: on the worker that answers.
    `kvcache-centric`: wherever the cache makes it cheapest. Defaults to kvcache-centric, or to all three in
    `benchmark-live`."""
    policy: str | None = None
    """How a worker is chosen: cost, sticky, kv-aware, cache-aware, lmetric, dynamo-kv, least-ttft, default (which is
    round robin), or module:Class for your own. Defaults to cost."""
    policy_weights: str | None = None
    """Other values for the policy's constants, such as `load-gap=8,least-match=0.5`."""
    gate: bool | None = None
    """Turn off the gate, at which new sessions wait while the fleet is full. Past its capacity, the fleet then serves
    nobody in time. Defaults to on."""
    kvcache_direct_max_uncached_tokens: int | None = None
    """Skip the prefill worker when no more tokens than this are uncached. Unless it is given, `cost` compares prices
    instead. Defaults to 2048 times --length-scale."""
    kvcache_admission_mode: Literal["router", "worker"] | None = None
    """Judge the room on a decode worker from the router's own counts, or ask the worker before each turn. Defaults to
    router."""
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
    """After a seed, the prefill worker evicts its copy first, or keeps it like any other, which is all that vLLM and
    SGLang can do. Defaults to release-after-transfer on built-in workers."""
    kvcache_prefill_priority_eviction: bool | None = None
    """Give seeded prefixes a lower eviction priority on the prefill worker. Not on vLLM."""
    kvcache_prefill_direct_priority: int | None = None
    """The eviction priority of seeded prefixes. Defaults to -100."""
    kvcache_prefill_normal_priority: int | None = None
    """The eviction priority of the other prefixes. Defaults to 100."""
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
        if self.mechanism and Mechanism.KVCACHE_CENTRIC not in self.mechanisms():
            reason = "applies only to kvcache-centric: give that --mechanism, or leave it out"
            refuse_given(self, _FOR_KVCACHE_CENTRIC, reason)
        for name, value in self.given().items():
            flag = flag_name(name)
            if name in _FOR_WORKER_ADMISSION:
                require(
                    value < 0 or self.kvcache_admission_mode == "worker",
                    f"{flag} needs --kvcache-admission-mode worker",
                    field=name,
                )
            if name in _FOR_PRIORITY_EVICTION:
                needed = "--kvcache-prefill-priority-eviction"
                require(bool(self.kvcache_prefill_priority_eviction), f"{flag} needs {needed}", field=name)
                require(abs(value) < 2**63, f"{flag} must fit in 64 bits", field=name)
        require(
            self.backpressure_max_pause_s is None or bool(self.enable_backpressure),
            "--backpressure-max-pause-s needs --enable-backpressure",
            field="backpressure_max_pause_s",
        )

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value not in (None, ())}

    def mechanisms(self) -> list[Mechanism]:
        return list(dict.fromkeys(map(parse_mechanism, self.mechanism)))

    def only_mechanism(self) -> Mechanism:
        named = self.mechanisms()
        if len(named) > 1:
            raise UsageError("a router runs one --mechanism; only benchmark-live compares several: give one")
        return named[0] if named else Mechanism.KVCACHE_CENTRIC

    @property
    def policy_name(self) -> str:
        return self.policy or "cost"

    def new_policy(self) -> "Policy":
        # The policies import NumPy, which would double the time that `--help` takes.
        from warmturn.routing.policies.catalogue import make_policy

        weights = {}
        for pair in filter(None, re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", self.policy_weights or ""))):
            found = re.fullmatch(r"([\w-]+)=(\d{1,12}(?:\.\d*)?|\.\d+)", pair)
            if found is None:
                raise UsageError(
                    f"--policy-weights takes name=number, with no number below 0, not {pair!r}", field="policy_weights"
                )
            weights[found[1].lower().replace("-", "_")] = float(found[2])
        return make_policy(self.policy_name, weights)

    def config(self) -> RouterConfig:
        has_priorities = bool(self.kvcache_prefill_priority_eviction)
        # A policy that prices a prefill weighs the worker's requests itself.
        max_requests = -1 if self._policy_decides_skipping() else _SEED_MAX_REQUESTS
        seeded_priority = given_or(self.kvcache_prefill_direct_priority, _SEEDED_PRIORITY)
        unseeded_priority = given_or(self.kvcache_prefill_normal_priority, _UNSEEDED_PRIORITY)
        seeding = SeedingConfig(
            min_turn=given_or(self.kvcache_seed_min_turn_id, 1),
            max_output_tokens=_limit(self.kvcache_seed_max_output_tokens),
            max_resident_tokens=_limit(self.kvcache_seed_max_resident_tokens),
            max_requests=_limit(given_or(self.kvcache_seed_max_inflight_decode, max_requests)),
            max_transfer_queue=_limit(self.kvcache_seed_max_decode_transfer_queue_reqs),
            direct_max_transfer_queue=_limit(self.kvcache_direct_max_decode_transfer_queue_reqs),
            prefill_keeps_backup=self.kvcache_prefill_backup_policy == "capacity-backup",
            seeded_priority=seeded_priority if has_priorities else None,
            unseeded_priority=unseeded_priority if has_priorities else None,
        )
        return RouterConfig(
            mechanism=self.only_mechanism(),
            new_policy=self.new_policy,
            policy_skips_prefill=self._policy_skips_prefill(),
            direct_max_uncached_tokens=self.direct_max_uncached_tokens(),
            seeding=seeding,
            has_gate=self.gate is not False,
            asks_for_admission=self.kvcache_admission_mode == "worker",
            max_pause_s=given_or(self.backpressure_max_pause_s, _MAX_PAUSE_S) if self.enable_backpressure else None,
        )

    def direct_max_uncached_tokens(self, length_scale: float = 1.0) -> int:
        usual = round(DEFAULT_DIRECT_MAX_UNCACHED_TOKENS * length_scale)
        return given_or(self.kvcache_direct_max_uncached_tokens, usual)

    def resolved(self, mechanism: Mechanism, length_scale: float = 1.0) -> "RoutingSettings":
        """Returns the settings of one router, with its defaults filled in for a workload whose lengths are scaled."""
        threshold = None if self._policy_skips_prefill() else self.direct_max_uncached_tokens(length_scale)
        filled = replace(self, mechanism=(), policy=self.policy_name, kvcache_direct_max_uncached_tokens=threshold)
        return filled.for_mechanisms([mechanism])

    def for_mechanisms(self, mechanisms: list[Mechanism]) -> "RoutingSettings":
        """Returns the settings for these mechanisms, without the flags that do not apply to them."""
        given: dict[str, Any] = self.given() | {"mechanism": tuple(each.value for each in mechanisms)}
        if Mechanism.KVCACHE_CENTRIC not in mechanisms:
            given = {name: value for name, value in given.items() if name not in _FOR_KVCACHE_CENTRIC}
        return RoutingSettings(**given)

    def without_oracle(self) -> "RoutingSettings":
        """Returns the settings for a live router, for which the replayer plays the oracle."""
        return replace(self, kvcache_seed_only_multiturn_sessions=None)

    def require_no_oracle(self) -> None:
        require(
            not self.kvcache_seed_only_multiturn_sessions,
            "--kvcache-seed-only-multiturn-sessions needs a trace's future, which a router in service lacks: "
            "leave it out",
        )

    def require_effect(self, has_prefill_workers: bool) -> None:
        if not has_prefill_workers:
            refuse_given(self, _FOR_PREFILL_WORKERS, "has no use without a prefill worker: add one, or leave it out")

    def require_honoured_by(self, engine: str | None) -> None:
        if engine is None:
            return
        capabilities = capabilities_of(engine)
        require(
            capabilities.evicts_on_hint or self.kvcache_prefill_backup_policy != "release-after-transfer",
            f"--kvcache-prefill-backup-policy release-after-transfer: {engine} cannot be told to let a prefix go: "
            "give capacity-backup",
            field="kvcache_prefill_backup_policy",
        )
        require(
            capabilities.evicts_by_priority or not self.kvcache_prefill_priority_eviction,
            f"--kvcache-prefill-priority-eviction: {engine} evicts by age alone: leave it out",
            field="kvcache_prefill_priority_eviction",
        )

    def _policy_decides_skipping(self) -> bool:
        from warmturn.routing.policies.base import decides_skipping

        return decides_skipping(self.new_policy())

    def _policy_skips_prefill(self) -> bool:
        """A threshold that is given goes over the policy."""
        return self.kvcache_direct_max_uncached_tokens is None and self._policy_decides_skipping()


def parse_mechanism(name: str) -> Mechanism:
    try:
        return _OTHER_NAMES.get(name) or Mechanism(name)
    except ValueError:
        raise UsageError(
            f"--mechanism must be one of {', '.join(Mechanism)}, not {name!r}", field="mechanism"
        ) from None


def _limit(given: int | None) -> float:
    return inf if given is None or given < 0 else given
