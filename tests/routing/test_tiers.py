"""What the router believes of each tier, and what it takes each to cost."""

from dataclasses import replace

import pytest
from support.cores import prompt, reserved, serve

from warmturn.routing.bounds import Bound
from warmturn.routing.capabilities import VLLM_PLUGIN
from warmturn.routing.config import Mechanism
from warmturn.routing.latency_model import Fetched, LatencyModel
from warmturn.routing.model import Outcome, Role, RouteKind, WorkerSpec
from warmturn.routing.policies.base import Policy
from warmturn.routing.pressure import Pressure
from warmturn.routing.router import Router
from warmturn.routing.settings import RoutingSettings
from warmturn.wire.apis import Usage

# Each letter is 100 tokens.
HISTORY, DEVICE, HOST, DISK = "abcdefgh", 1000, 2000, 100_000
SPEC = WorkerSpec("X0", Role.DIRECT, DEVICE, VLLM_PLUGIN, host_capacity_tokens=HOST, disk_capacity_tokens=DISK)


class Watching(Policy):
    """Picks the first worker, and keeps what it was shown."""

    def __init__(self):
        self.shown = {}

    def pick(self, candidates, situation):
        self.shown = {each.name: each for each in candidates}
        return candidates[0]


WATCHING = Watching()


def router_of(policy="cost", spec=SPEC):
    """With no policy's name, it has `WATCHING`."""
    settings = RoutingSettings(policy=policy or "cost", kvcache_direct_max_uncached_tokens=200)
    config = settings.resolved(Mechanism.KVCACHE_CENTRIC).config()
    return Router([spec, replace(spec, name="X1")], config if policy else replace(config, new_policy=lambda: WATCHING))


def push_out(router, prompts):
    """One leaves a session of 800 tokens only on the host, and two only on disk."""
    for letter in "xyz"[:prompts]:
        serve(router, letter * 9, f"other {letter}", target="X0")


def paused_session(prompts, policy="cost", spec=SPEC):
    router = router_of(policy, spec)
    serve(router, HISTORY, "s", target="X0")
    push_out(router, prompts)
    return router


@pytest.mark.parametrize(
    ("prompts", "at_home", "elsewhere"),
    [(0, (800, 0, 0), (800, False)), (1, (800, 800, 0), (800, True)), (2, (800, 0, 800), (0, False))],
)
def test_a_policy_is_shown_each_tier_and_no_pull_comes_from_a_disk(prompts, at_home, elsewhere):
    reserved(paused_session(prompts, policy=None), HISTORY + "i", "s")
    home, other = WATCHING.shown.values()
    assert (home.cached_tokens, home.host_tokens, home.disk_tokens) == at_home
    assert (other.pullable_tokens, other.pulls_from_host) == elsewhere


@pytest.mark.parametrize("policy", ["cost", "kv-aware", "dynamo-kv", "least-ttft"])
def test_a_conversation_that_is_only_on_disk_goes_back_there_and_is_not_cold(policy):
    router = paused_session(2, policy)
    # Computing is slow here, and reading is not.
    for _ in range(50):
        router.latency.observe(0, 800, Fetched(), 4.0)
        router.latency.observe(800, 0, Fetched(from_disk=800), 0.1)
    turn = reserved(router, HISTORY + "i", "s")
    assert (turn.route.worker, turn.route.kind, turn.was_believed_cold) == ("X0", RouteKind.DIRECT, False)
    assert router.loads["X0"].queued_prefill_tokens == 100


def test_without_the_tier_it_is_cold():
    router = paused_session(2, spec=replace(SPEC, disk_capacity_tokens=0))
    assert reserved(router, HISTORY + "i", "s").was_believed_cold


@pytest.mark.parametrize("policy", ["cost", "least-ttft"])
def test_a_disk_that_is_slower_than_computing_is_priced_so(policy):
    router = paused_session(2, policy)
    for _ in range(50):
        router.latency.observe(0, 800, Fetched(), 0.1)
        router.latency.observe(800, 0, Fetched(from_disk=800), 4.0)
    assert reserved(router, HISTORY + "i", "s").route.worker == "X1"


def test_a_drop_leaves_the_copy_on_disk_and_a_peer_that_has_more_is_still_pulled_from():
    router = paused_session(0, policy=None)
    assert serve(router, HISTORY + "i", "s", target="X1").drop_source
    turn = reserved(router, HISTORY + "ij", "s")
    assert turn.reservation.lookup.on_disk == {"X0": 800}
    assert (WATCHING.shown["X0"].disk_tokens, WATCHING.shown["X0"].pullable_tokens) == (0, 900)
    assert turn.route.source == "X1"


def test_a_shorter_prefix_on_a_peer_is_not_pulled():
    router = paused_session(2)
    serve(router, HISTORY[:5] + "z", "neighbour", target="X1")
    route = reserved(router, HISTORY + "i", "s", target="X0").route
    assert (route.kind, route.source) == (RouteKind.DIRECT, None)


def test_two_misses_on_disk_end_the_belief_in_what_is_older():
    router = router_of()
    for letter in "abc":
        serve(router, letter * 8, letter, target="X0")
    push_out(router, 3)
    for letter in "bc":
        serve(router, letter * 9, letter, cached_tokens=0, target="X0")
    assert reserved(router, "a" * 9, "a").was_believed_cold


def test_a_restart_empties_it_and_a_late_word_of_its_size_does_not():
    router = paused_session(0, spec=replace(SPEC, host_capacity_tokens=0, disk_capacity_tokens=0))
    router.update_worker(SPEC)
    assert not serve(router, HISTORY + "i", "s").source
    push_out(router, 2)
    router.update_worker(replace(SPEC, disk_capacity_tokens=0))
    conversation = router.conversations.get("s")
    assert router.caches.look_up(prompt(HISTORY), conversation).on_disk == {"X0": 800}
    router.add_worker(SPEC)
    assert router.caches.look_up(prompt(HISTORY), conversation).is_cold(prompt(HISTORY))


def test_the_gate_counts_it_as_cache():
    pressure = Pressure(router_of())
    pressure.update(0.0)
    assert pressure.limits[Bound.CACHE] == pytest.approx(1.1 * 2 * DISK)


def timed(router, blocks, session, ttft_s, cached_tokens, target):
    turn = reserved(router, blocks, session, target=target)
    router.note_first_token(turn, ttft_s)
    router.release(turn, Outcome.OK, ttft_s, Usage(None, 0, cached_tokens))
    router.finish(turn, ttft_s)
    return turn


@pytest.mark.parametrize(
    ("prompts", "target", "fetched"),
    [
        (0, "X1", Fetched(from_peer=800)),
        (1, "X1", Fetched(from_peer_host=800)),
        (1, "X0", Fetched(from_host=800)),
        (2, "X0", Fetched(from_disk=800)),
    ],
)
def test_a_turn_teaches_the_speed_of_the_place_that_it_came_from(monkeypatch, prompts, target, fetched):
    router, observed = paused_session(prompts), []
    monkeypatch.setattr(router.latency, "observe", lambda *arguments: observed.append(arguments))
    timed(router, HISTORY + "i", "s", 0.5, 800, target)
    assert observed == [(800, 100, fetched, 0.5)]


def test_reading_from_disk_is_no_queue():
    router = paused_session(2)
    for _ in range(50):
        router.latency.observe(0, 800, Fetched(), 0.1)
        router.latency.observe(800, 0, Fetched(from_disk=800), 4.0)
    assert timed(router, HISTORY + "i", "s", 4.0, 800, target="X0").queued_s < 0


def test_each_place_has_a_speed_of_its_own():
    speeds, tokens = LatencyModel(), 100_000
    seconds = {"from_peer": 0.1, "from_peer_host": 0.6, "from_host": 0.3, "from_disk": 2.0}
    for _ in range(100):
        speeds.observe(0, 1, Fetched(), 0.03)
        for place, fetch_s in seconds.items():
            speeds.observe(tokens, 1, Fetched(**{place: tokens}), 0.03 + fetch_s)
    learnt = speeds.pull_s(tokens), speeds.pull_s(tokens, True), speeds.restore_s(tokens), speeds.disk_read_s(tokens)
    assert learnt == pytest.approx(tuple(seconds.values()), rel=0.05)


def test_before_any_is_seen_a_pull_from_a_host_tier_is_no_quicker_than_the_link():
    speeds = LatencyModel()
    for _ in range(100):
        speeds.observe(0, 1, Fetched(), 0.03)
        speeds.observe(0, 1000, Fetched(), 0.05)
        speeds.observe(100_000, 1, Fetched(from_peer=100_000), 3.3)
    assert speeds.pull_s(100_000, is_from_host=True) == pytest.approx(3.3, rel=0.05)


@pytest.mark.parametrize(("prompts", "worker"), [(0, "X1"), (1, "X0")])
def test_a_conversation_waits_at_home_rather_than_be_pulled_slowly_from_the_host_tier(prompts, worker):
    router = paused_session(prompts, "least-ttft")
    for _ in range(50):
        router.latency.observe(0, 100, Fetched(), 0.02)
        router.latency.observe(80_000, 0, Fetched(from_peer=80_000), 0.3)
        router.latency.observe(80_000, 0, Fetched(from_host=80_000), 0.3)
        router.latency.observe(80_000, 0, Fetched(from_peer_host=80_000), 4.0)
    reserved(router, "q", "queued", target="X0")
    assert reserved(router, HISTORY + "i", "s").route.worker == worker
