"""A semaphore whose holders take different amounts, and in which no team can take all."""

import asyncio
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

# This part is set aside among the teams, by their shares. The rest goes to whoever comes.
_RESERVED_PART = 0.5


class Budget:
    """Each `team` is a name, or None where there are none. Nothing is taken back, so what is fair is kept free."""

    def __init__(self, total: int) -> None:
        self.taken = 0
        self.taken_by: dict[str | None, int] = {}
        self._total = total
        self._reserves: dict[str | None, int] = {}
        self._common = total
        self._common_taken = 0
        # The team that was served longest ago is first.
        self._waiting: dict[str | None, deque[tuple[int, asyncio.Future[None]]]] = {}

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiting)

    def set_shares(self, shares: Mapping[str, float]) -> None:
        per_share = _RESERVED_PART * self._total / sum(shares.values())
        self._reserves = {team: int(per_share * share) for team, share in shares.items()}
        self._common = self._total - sum(self._reserves.values())
        self._common_taken = sum(max(0, taken - self._reserves.get(team, 0)) for team, taken in self.taken_by.items())
        self._grant()

    def is_over_half(self, team: str | None) -> bool:
        """Whether half of what is open to this team is taken. Never while it uses under half of its own reserve."""
        own = self.taken_by.get(team, 0)
        reserve = self._reserves.get(team, 0)
        if 2 * own <= reserve:
            return False
        return 2 * (self._common_taken + min(own, reserve)) > self._common + reserve

    def take_if_free(self, amount: int, team: str | None) -> bool:
        from_common = self._from_common(amount, team)
        jumps_queue = team in self._waiting or (from_common and self._waiting)
        if jumps_queue or not self._has_room(amount, from_common):
            return False
        self._charge(amount, from_common, team)
        return True

    async def wait_for(self, amount: int, team: str | None) -> None:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(team, deque()).append((amount, granted))
        self._grant()
        try:
            await granted
        except BaseException:
            if granted.cancelled():
                with suppress(KeyError, ValueError):
                    self._waiting[team].remove((amount, granted))
                self._grant()
            else:
                # It was granted just as its task was cancelled.
                self.give_back(amount, team)
            raise

    def give_back(self, amount: int, team: str | None) -> None:
        self._charge(-amount, self._from_common(-amount, team), team)
        if self._waiting:
            self._grant()

    def _from_common(self, amount: int, team: str | None) -> int:
        """How much of an amount lies beyond the team's reserve."""
        if not self._reserves:
            return amount
        beyond_reserve = self.taken_by.get(team, 0) - self._reserves.get(team, 0)
        return max(0, beyond_reserve + amount) - max(0, beyond_reserve)

    def _has_room(self, amount: int, from_common: int) -> bool:
        """After the shares have changed, a reserve may be in others' hands for a while."""
        if self.taken + amount > self._total:
            return False
        return not from_common or self._common_taken + from_common <= self._common

    def _charge(self, amount: int, from_common: int, team: str | None) -> None:
        self.taken += amount
        self._common_taken += from_common
        self.taken_by[team] = self.taken_by.get(team, 0) + amount

    def _grant(self) -> None:
        while self._grant_one():
            pass

    def _grant_one(self) -> bool:
        """Teams take turns. Only within its reserve may one pass another, or small amounts would starve large ones."""
        is_common_awaited = False
        for team, waiters in list(self._waiting.items()):
            while waiters and waiters[0][1].cancelled():
                waiters.popleft()
            if not waiters:
                del self._waiting[team]
                continue
            amount, granted = waiters[0]
            from_common = self._from_common(amount, team)
            if (from_common and is_common_awaited) or not self._has_room(amount, from_common):
                is_common_awaited = True
                continue
            waiters.popleft()
            self._charge(amount, from_common, team)
            granted.set_result(None)
            # To the back of the line.
            self._waiting[team] = self._waiting.pop(team)
            return True
        return False
