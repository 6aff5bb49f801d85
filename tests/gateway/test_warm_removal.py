"""Workers that leave and join with the sessions kept warm, on real timed workers."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.gateways import ADMIN, engine, states, worker_of
from support.http import assert_at_rest, call, complete, eventually, info
from support.teams import key_of, teams_file

from warmturn.gateway.dialects.base import ServerAddress
from warmturn.routing.model import Role

TOKENS = 640
AT_FIRST = {"x-smg-target-worker": "0"}


def prompt_of(index):
    return list(range(1000 * index + 1000, 1000 * index + 1000 + TOKENS))


def start_sessions(router, count, headers=AT_FIRST):
    """Returns each one's next prompt."""
    replies = [complete(router.url, prompt_of(each), 17, f"s{each}", headers) for each in range(count)]
    return [[*prompt_of(index), *reply.token_ids, 7] for index, reply in enumerate(replies)]


def follow_up(router, prompts):
    return [complete(router.url, prompt, 1, f"s{index}") for index, prompt in enumerate(prompts)]


def admin(router, path, method="POST"):
    return call(f"{router.url}/workers/{path}", headers=ADMIN, method=method)


def entry(router, index=0):
    return call(f"{router.url}/workers", None, ADMIN).json["workers"][index]


def sessions_on(worker):
    return call(f"{worker.url}/kv/sessions").json["resident_tokens"]


@pytest.fixture
def held_reads(monkeypatch):
    """Every copy between workers waits for this."""
    may_read = threading.Event()
    monkeypatch.setattr("warmturn.transfer.transports.modelled._take_time", lambda *_: may_read.wait(20))
    yield may_read
    may_read.set()


@pytest.mark.parametrize("options", [{}, {"host_cache_bytes": "2GiB"}, {"kv_events_port": 0}], ids=str)
def test_a_deleted_worker_hands_every_session_over_and_nothing_is_computed(host, caplog, options):
    caplog.set_level(logging.INFO, "warmturn")
    old, *others = (host.timed_worker(speed_up=20, **options) for _ in range(3))
    router = host.router(direct=[old, *others], admin_key="admin")
    prompts = start_sessions(router, 4)
    assert admin(router, "direct-0", "DELETE").json["workers"][0]["sessions_to_move"] == 4
    eventually(lambda: "direct-0" not in states(router.url))
    assert "an operator asked for that; 4 sessions moved" in caplog.text
    assert_at_rest(*(each.url for each in (old, *others)))
    old.stop()

    for other in others:
        assert list(sessions_on(other).values()) == [TOKENS + 16] * 2
        assert info(other.url)["prompt_tokens"]["total"] == 0
        assert (info(other.url)["pages"]["cached"] == 0) == ("host_cache_bytes" in options)
    homes = {name: f"direct-{index}" for index, other in enumerate(others, 1) for name in sessions_on(other)}
    for index, reply in enumerate(follow_up(router, prompts)):
        assert (reply.route, worker_of(reply), reply.cached_tokens) == ("direct", homes[f"s{index}"], TOKENS + 16)


def test_a_worker_that_its_source_no_longer_lists_hands_its_sessions_over(host, monkeypatch):
    old, new = host.timed_worker(speed_up=20), host.timed_worker(speed_up=20)
    listed = [old, new]

    async def watch(self):
        while True:
            yield {ServerAddress(Role.DIRECT, each.url): True for each in listed}
            await asyncio.sleep(0.01)

    monkeypatch.setattr("warmturn.gateway.dns.DnsSource.watch", watch)
    router = host.router(direct=[old], follow_dns=True, admin_key="admin")
    prompts = start_sessions(router, 2)
    listed.remove(old)
    eventually(lambda: "direct-0" not in states(router.url))
    old.stop()
    assert [reply.cached_tokens for reply in follow_up(router, prompts)] == [TOKENS + 16] * 2


def test_a_follow_up_during_a_move_pulls_from_the_worker_that_is_leaving(host, held_reads):
    workers = [host.timed_worker(speed_up=20) for _ in range(2)]
    router = host.router(direct=workers, admin_key="admin")
    prompts = start_sessions(router, 2)
    admin(router, "direct-0", "DELETE")
    eventually(lambda: info(workers[1].url)["pages"]["pinned"])
    assert call(f"{workers[1].url}/reset_prefix_cache", b"").json == {"success": False}
    with ThreadPoolExecutor() as threads:
        asked = threads.submit(complete, router.url, prompts[1], 1, "s1")
        eventually(lambda: info(workers[1].url)["load"]["running_requests"])
        assert (entry(router)["state"], entry(router)["sessions_to_move"]) == ("draining", 2)
        held_reads.set()
    assert (asked.result().route, asked.result().cached_tokens) == ("move", TOKENS + 16)
    eventually(lambda: "direct-0" not in states(router.url))
    assert [reply.cached_tokens for reply in follow_up(router, prompts)] == [TOKENS + 16] * 2
    assert_at_rest(*(each.url for each in workers))


def test_a_first_turn_that_is_in_flight_ends_and_then_moves(host):
    old, new = host.timed_worker(), host.timed_worker()
    router = host.router(direct=[old, new], admin_key="admin")
    with ThreadPoolExecutor() as threads:
        asked = threads.submit(complete, router.url, prompt_of(0), 129, "s0", AT_FIRST)
        eventually(lambda: entry(router)["requests_in_flight"])
        admin(router, "direct-0", "DELETE")
    eventually(lambda: "direct-0" not in states(router.url))
    assert (worker_of(asked.result()), sessions_on(new)) == ("direct-0", {"s0": TOKENS + 128})


@pytest.mark.parametrize("query", ["grace_s=0", "grace_s=0.2", "force=true"])
def test_the_grace_period_bounds_a_removal(host, held_reads, query):
    workers = [host.timed_worker(speed_up=20) for _ in range(2)]
    router = host.router(direct=workers, admin_key="admin")
    start_sessions(router, 2)
    admin(router, f"direct-0?{query}", "DELETE")
    eventually(lambda: "direct-0" not in states(router.url), 10)
    assert sessions_on(workers[1]) == {}


def test_a_drain_is_undone_and_the_worker_takes_its_share_back(host):
    workers = [host.timed_worker(speed_up=20) for _ in range(2)]
    router = host.router(direct=workers, admin_key="admin")
    prompts = start_sessions(router, 4)
    assert {admin(router, f"direct-0/drain?grace_s={each}").status for each in ("-1", "nan", "soon", "1e9")} == {400}
    assert entry(router)["state"] == "up"
    admin(router, "direct-0/drain")
    eventually(lambda: (entry(router)["sessions_to_move"], entry(router)["sessions_moved"]) == (0, 4))
    replies = follow_up(router, prompts)
    assert {(worker_of(reply), reply.cached_tokens) for reply in replies} == {("direct-1", TOKENS + 16)}

    assert call(f"{router.url}/workers/direct-0/undrain", b"").status == 403
    assert admin(router, "direct-0/undrain").json["workers"][0]["state"] == "up"
    eventually(lambda: router.core.loads["direct-0"].conversations == 2)
    replies = follow_up(router, [[*prompt, 8] for prompt in prompts])
    assert sorted(map(worker_of, replies)) == ["direct-0", "direct-0", "direct-1", "direct-1"]
    assert {(reply.route, reply.cached_tokens) for reply in replies} == {("direct", TOKENS + 16)}
    eventually(lambda: [len(sessions_on(each)) for each in workers] == [2, 2])


def test_a_removal_is_not_undone(host, held_reads):
    router = host.router(direct=[host.timed_worker(speed_up=20) for _ in range(2)], admin_key="admin")
    start_sessions(router, 1)
    admin(router, "direct-0", "DELETE")
    assert admin(router, "direct-0/undrain").status == 409


def test_a_new_worker_takes_its_share(host):
    old, new = host.timed_worker(speed_up=20), host.timed_worker(speed_up=20)
    router = host.router(direct=[old], admin_key="admin")
    start_sessions(router, 4, headers={})
    call(f"{router.url}/workers", {"url": new.url}, ADMIN)
    eventually(lambda: router.core.loads["direct-1"].conversations == 2)
    assert sorted(sessions_on(new)) == ["s2", "s3"]


def test_each_teams_cache_moves_and_stays_its_own(host, tmp_path):
    workers = [host.timed_worker(speed_up=20, worker_api_key="inner") for _ in range(2)]
    router = host.router(direct=workers, admin_key="admin", worker_api_key="inner", teams=teams_file(tmp_path, *"ab"))
    (prompt,) = start_sessions(router, 1, AT_FIRST | key_of("a"))
    admin(router, "direct-0", "DELETE")
    eventually(lambda: "direct-0" not in states(router.url))
    cached = {team: complete(router.url, prompt, 1, "s0", key_of(team)).cached_tokens for team in "ba"}
    assert cached == {"b": 0, "a": TOKENS + 16}


def test_a_source_that_has_died_does_not_hold_its_removal_up(host, caplog):
    old, new = host.timed_worker(speed_up=20), host.timed_worker(speed_up=20)
    router = host.router(direct=[old, new], admin_key="admin", health_interval_s=600)
    prompts = start_sessions(router, 2)
    old.stop()
    admin(router, "direct-0", "DELETE")
    eventually(lambda: "direct-0" not in states(router.url))
    assert caplog.text.count("direct-1 could not take a session from direct-0") == 1
    assert [reply.cached_tokens for reply in follow_up(router, prompts)] == [0, 0]


def test_an_engine_that_cannot_move_sessions_is_named_once(host, caplog):
    reply = {"choices": [{"text": "x"}], "usage": {"prompt_tokens": TOKENS, "completion_tokens": 1}}
    servers = [engine(host, "vllm", reply) for _ in range(3)]
    router = host.router(direct=servers, admin_key="admin")
    for index in range(2):
        complete(router.url, prompt_of(index), 1, f"s{index}", {"x-smg-target-worker": str(index)})
    for index in range(2):
        admin(router, f"direct-{index}", "DELETE")
    eventually(lambda: states(router.url) == {"direct-2": "up"})
    assert caplog.text.count("a worker that leaves takes its sessions' caches with it") == 1
    assert servers[2].bodies == []


def test_a_take_gives_way_to_requests_and_says_what_it_could_not_do(host):
    source, small = host.timed_worker(speed_up=20), host.timed_worker(kv_cache_bytes="32MiB")
    capacity = info(small.url)["profile"]["capacity_tokens"]
    complete(source.url, [5] * (capacity - 15), 1, "s")

    def take(name, url=source.url):
        return call(f"{small.url}/kv/take", {"take": {"session_id": name, "turn": 1}, "remote_bootstrap_addr": url})

    assert take("unknown").json == {"taken_tokens": 0}
    with ThreadPoolExecutor() as threads:
        threads.submit(complete, small.url, [6] * 32, 200)
        eventually(lambda: info(small.url)["load"]["running_requests"])
        assert take("s").json == {"taken_tokens": 0, "has_room": False}
    assert take("s").json == take("s").json == {"taken_tokens": capacity - 16}
    assert take("s", url=None).status == 400
    assert_at_rest(source.url, small.url)
