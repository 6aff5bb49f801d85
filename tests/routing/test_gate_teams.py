"""How the gate divides a full fleet among teams."""

import pytest
from support.gated_fleets import USUAL, WORKER_TOKENS, Fleet

from warmturn.routing.gate import Patience
from warmturn.routing.teams import EVERYONE, Team


def admitted_of(fleet, team, count):
    """Of so many newcomers. Each is served until it is past its youth."""
    for index in range(count):
        turn = fleet.send(f"{team.name}-{index}", patience=Patience.LEAVES, team=team)
        if not fleet.has_gone(turn):
            return index
        fleet.end(turn)
        fleet.now_s += 0.1
        for _ in range(20):
            fleet.serve(f"{team.name}-{index}", team=team)
    return count


@pytest.mark.parametrize(("share", "sessions"), [(1, 10), (3, 15)])
def test_a_team_gets_its_share_at_once_however_long_anothers_line_is(share, sessions):
    fleet = Fleet(workers=2).fill()
    line = [fleet.send(f"flood-{index}") for index in range(50)]
    assert not any(map(fleet.has_gone, line))
    assert admitted_of(fleet, Team("quiet", share), 30) == pytest.approx(sessions, abs=3)


def test_a_team_that_is_alone_has_the_whole_fleet():
    assert admitted_of(Fleet(), Team("small", 0.01), 30) == admitted_of(Fleet(), EVERYONE, 30) >= 10


def test_a_team_over_its_share_gives_way_even_with_warm_turns():
    fleet = Fleet(workers=2).fill()
    quiet = Team("quiet")
    assert admitted_of(fleet, quiet, 6) == 6
    turns = [fleet.send(session) for session in fleet.residents]
    assert 3 <= sum(not fleet.has_gone(turn) for turn in turns) <= 8
    assert fleet.has_gone(fleet.send("quiet-0", USUAL + 1, team=quiet))


def test_room_that_comes_free_is_divided_by_shares():
    fleet = Fleet()
    teams = Team("small", 1), Team("large", 3)
    turns = [fleet.send(f"{team.name}-{index}", team=team) for index in range(60) for team in teams]
    for _ in range(3):
        fleet.grow(WORKER_TOKENS)
    fleet.wait(2)
    small, large = (sum(fleet.has_gone(turn) for turn in turns if turn.team is team) for team in teams)
    assert large == pytest.approx(3 * small, abs=3)
    assert small + large >= 36


def test_a_team_in_line_past_its_share_leaves_the_others_a_tenth_of_the_fleet():
    def admitted_after_growth(team):
        fleet = Fleet(workers=2).fill()
        line = [fleet.send(f"flood-{index}") for index in range(50)]
        fleet.grow(WORKER_TOKENS)
        line.append(fleet.send("last", team=team))
        fleet.wait(1)
        return sum(map(fleet.has_gone, line))

    assert admitted_after_growth(EVERYONE) - admitted_after_growth(Team("quiet")) in (2, 3)
