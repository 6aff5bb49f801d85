"""Room that teams share."""

import asyncio
import random

from warmturn.gateway.budget import Budget


def shared(total, **shares):
    budget = Budget(total)
    budget.set_shares(shares)
    return budget


def fill(budget, team):
    while budget.take_if_free(1, team):
        pass
    return budget.taken_by[team]


def test_floods_leave_each_team_half_of_its_share():
    budget = shared(80, a=1, b=1, c=2)
    assert [fill(budget, "a"), fill(budget, "b")] == [50, 10]
    assert budget.take_if_free(1, "c")
    assert [budget.is_over_half(team) for team in "ac"] == [True, False]
    assert fill(budget, "c") == 20


def test_one_team_alone_in_its_file_has_everything():
    assert fill(shared(80, a=3), "a") == 80


def test_teams_that_wait_take_turns():
    async def order():
        budget, served = shared(1, a=1, b=1), []

        async def use(team):
            await budget.wait_for(1, team)
            served.append(team)
            budget.give_back(1, team)

        fill(budget, "a")
        users = asyncio.gather(*map(use, "aaaabb"))
        await asyncio.sleep(0)
        budget.give_back(1, "a")
        await users
        return "".join(served)

    assert asyncio.run(order()) == "ababaa"


def test_nothing_is_lost_or_overdrawn_through_cancellations_and_new_shares():
    async def churn():
        draw, budget = random.Random(0), shared(20, a=1, b=1)

        async def use(amount, team):
            if not budget.take_if_free(amount, team):
                await budget.wait_for(amount, team)
            try:
                assert budget.taken <= 20
                for _ in range(amount):
                    await asyncio.sleep(0)
            finally:
                budget.give_back(amount, team)

        users = []
        for step in range(2000):
            users.append(asyncio.create_task(use(draw.randint(1, 10), draw.choice("abc"))))
            if step % 3 == 0:
                draw.choice(users[-20:]).cancel()
            if step % 50 == 0:
                budget.set_shares({team: draw.randint(1, 9) for team in draw.sample("abc", 2)})
            await asyncio.sleep(0)
        async with asyncio.timeout(20):
            ends = await asyncio.gather(*users, return_exceptions=True)
        assert not any(isinstance(end, Exception) for end in ends)
        assert (budget.taken, budget.has_waiters) == (0, False)
        budget.set_shares({"a": 1})
        assert fill(budget, "a") == 20

    asyncio.run(churn())
