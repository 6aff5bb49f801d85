"""Pins held on behalf of other workers. Each ends by itself if the peer never comes back."""

from dataclasses import dataclass

from warmturn.engine.prefix_cache import PrefixCache, Run


@dataclass(frozen=True, slots=True)
class _Lease:
    pinned: Run
    deadline_s: float


class Leases:
    def __init__(self, cache: PrefixCache, duration_s: float) -> None:
        self._cache = cache
        self._duration_s = duration_s
        # All leases last equally long, so the order of insertion is the order of deadlines.
        self._leases: dict[str, _Lease] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def __contains__(self, lease_id: str) -> bool:
        return lease_id in self._leases

    @property
    def next_deadline_s(self) -> float | None:
        return next((lease.deadline_s for lease in self._leases.values()), None)

    def grant(self, lease_id: str, run: Run, now_s: float) -> None:
        self._cache.pin(run)
        self.release(lease_id)
        self._leases[lease_id] = _Lease(run, now_s + self._duration_s)

    def release(self, lease_id: str) -> bool:
        """End a lease. True means that its pages stayed pinned from the grant until now."""
        lease = self._leases.pop(lease_id, None)
        if lease is not None:
            self._cache.unpin(lease.pinned)
        return lease is not None

    def expire(self, now_s: float) -> None:
        while (deadline_s := self.next_deadline_s) is not None and deadline_s <= now_s:
            self.release(next(iter(self._leases)))
