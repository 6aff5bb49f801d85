"""Who has how much of the working set. A full fleet is divided among the teams that use it, by their shares."""

from msgspec import Struct


class Team(Struct, frozen=True, gc=False):
    name: str
    # A weight: only its ratio to the others' counts.
    share: float = 1.0


# Where there are no teams.
EVERYONE = Team("")


class TeamTokens:
    def __init__(self) -> None:
        # By name, for the teams that have any tokens.
        self._tokens: dict[str, int] = {}
        self._shares: dict[str, float] = {}

    def add(self, team: Team, tokens: int) -> None:
        self._tokens[team.name] = self._tokens.get(team.name, 0) + tokens
        self._shares[team.name] = team.share

    def remove(self, team: Team, tokens: int) -> None:
        self._tokens[team.name] -= tokens
        if not self._tokens[team.name]:
            del self._tokens[team.name]
            del self._shares[team.name]

    def listing(self) -> list[tuple[Team, int]]:
        return [(Team(name, self._shares[name]), tokens) for name, tokens in self._tokens.items()]

    def has_rivals(self, team: Team) -> bool:
        own_entries = int(team.name in self._tokens)
        return len(self._tokens) > own_entries

    def share_used(self, team: Team, limit_tokens: float) -> float:
        """Returns a team's tokens over those that are due to it. What is due to an idle team goes to the others."""
        shares = self._shares | {team.name: team.share}
        due_tokens = limit_tokens * team.share / sum(shares.values())
        return self._tokens.get(team.name, 0) / due_tokens
