"""What routers learn from each other's reports. They are in this process, so that their cores can be looked at."""

import logging
from contextlib import ExitStack, closing
from itertools import islice

import pytest
from support.full_fleets import NO_WAIT, fill, keep_residents, turn
from support.gateways import ADMIN, assert_idle, states
from support.http import call, complete, eventually, send
from support.mocks import fixed
from support.replicas import KEY, hosted_routers, id_of, open_stream, router_of, sessions_of
from support.scripted import ScriptedWorker
from support.teams import key_of, teams_file
from support.threads import PATHS, AgentThread, at_once, is_whole, metric

from warmturn.common.errors import UsageError
from warmturn.common.network import free_port

WORKER_TOKENS = 8192
SESSION_TOKENS = 512


@pytest.fixture(autouse=True)
def quick_exchanges(monkeypatch):
    monkeypatch.setattr("warmturn.gateway.peers.group.EXCHANGE_S", 0.02)
    keep_residents(monkeypatch)


def fill_by_one(url, headers=None):
    return fill(url, lambda name: turn(name, SESSION_TOKENS), headers)


def test_a_peers_load_steers_turns_and_expires_with_it(host):
    workers = [ScriptedWorker(host, token_s=60), ScriptedWorker(host, token_s=60)]
    first, second = hosted_routers(host, 2, workers)
    with ExitStack() as streams:
        for router in (first, second):
            streams.enter_context(open_stream(router.url, next(sessions_of(router.url, router.url)))).getresponse()
            eventually(lambda: any(load.requests and load.live_tokens for load in second.core.loads.values()))
        assert [worker.running for worker in workers] == [1, 1]
        assert [metric(router.url, "warmturn_worker_requests") for router in (first, second)] == [1, 1]
        first.stop()
        eventually(lambda: sum(bool(load.requests or load.live_tokens) for load in second.core.loads.values()) == 1)
    assert_idle(second)


def test_a_worker_leaves_one_router_while_a_peer_uses_it(host):
    first, second = hosted_routers(host, 2, [ScriptedWorker(host, token_s=60)])
    with open_stream(first.url, next(sessions_of(first.url, first.url))):
        eventually(lambda: second.core.loads["direct-0"].requests)
        assert call(f"{second.url}/workers/direct-0", None, ADMIN, "DELETE").status == 202
        eventually(lambda: not states(second.url))


def test_each_router_moves_its_own_sessions_off_a_worker_and_tells_the_other(host):
    old, *others = (host.timed_worker(speed_up=20) for _ in range(3))
    first, second = hosted_routers(host, 2, [old, *others])
    names = [name for router in (first, second) for name in islice(sessions_of(router.url, router.url), 3)]
    prompts = {name: list(range(1000 * index, 1000 * index + 640)) for index, name in enumerate(names, 1)}
    for name, prompt in prompts.items():
        complete(first.url, prompt, 1, name, {"x-smg-target-worker": "0"})
    for router in (first, second):
        assert call(f"{router.url}/workers/direct-0", None, ADMIN, "DELETE").status == 202
    eventually(lambda: all("direct-0" not in states(router.url) for router in (first, second)))
    held = [name for worker in others for name in call(f"{worker.url}/kv/sessions").json["resident_tokens"]]
    assert sorted(held) == sorted(names)

    eventually(lambda: all(second.core.conversations.get(name).home for name in names))
    first.stop()
    assert [complete(second.url, [*prompt, 7], 1, name).cached_tokens for name, prompt in prompts.items()] == [640] * 6


@pytest.mark.parametrize("late_role", ["direct", "prefill"])
def test_a_turn_on_a_worker_that_this_router_has_yet_to_meet_is_learnt_when_it_joins(host, late_role):
    """These engines cannot be asked for their sessions, so only the peer's report can tell."""
    first, second = hosted_routers(host, 2, [ScriptedWorker(host, "sglang")])

    def add(worker, *routers):
        for router in routers:
            assert call(f"{router.url}/workers", {"url": worker.url, "role": worker.role}, ADMIN).status == 200

    late = ScriptedWorker(host, "sglang", late_role)
    add(late, first)
    if late_role == "prefill":
        add(ScriptedWorker(host, "sglang", "decode"), first, second)
    early_name, later_name = islice(sessions_of(first.url, first.url), 2)
    for name, target in ((early_name, "1"), (later_name, "0")):
        AgentThread(name, headers={"x-session-id": name, "x-smg-target-worker": target}).ask(first.url)
    conversations = second.core.conversations
    eventually(lambda: conversations.get(later_name))
    add(late, second)
    learnt = eventually(lambda: conversations.get(early_name), 2)
    assert (learnt.home, learnt.prefill_worker) == {
        "direct": ("direct-1", None),
        "prefill": ("decode-0", "prefill-0"),
    }[late_role]


@pytest.mark.parametrize("model", ["b", "b-sql", "claude-x"])
def test_a_turn_is_not_sent_to_a_router_that_cannot_serve_its_model(host, model):
    """This engine answers any name, so the other router would have the wrong model answer."""
    a, b = (ScriptedWorker(host, "sglang", model=name, adapters=[f"{name}-sql"]) for name in "ab")
    first, second = hosted_routers(host, 2, [a], model_alias=("claude-*=b",))
    named = {"x-session-id": next(sessions_of(second.url, first.url))}
    call(f"{first.url}/workers", {"url": b.url}, ADMIN)

    def ask(model):
        return call(f"{first.url}/v1/completions", {"model": model, "prompt": "x"}, named)

    assert (ask(model).status, len(a.turns), len(b.turns)) == (200, 0, 1)
    assert router_of(ask("a")) == id_of(second.url)
    call(f"{second.url}/workers", {"url": b.url}, ADMIN)
    eventually(lambda: router_of(ask(model)) == id_of(second.url))


def test_routers_together_admit_what_one_would_and_each_tells_the_whole_demand(host):
    alone = host.router(direct=[host.timed_worker(max_cache_tokens=WORKER_TOKENS)])
    first, second = hosted_routers(host, 2, [host.timed_worker(max_cache_tokens=WORKER_TOKENS)])
    admitted_alone = len(fill_by_one(alone.url))

    def admits(number):
        named = NO_WAIT | {"x-session-id": f"s{number}"}
        body = turn(f"s{number}", SESSION_TOKENS)
        return all(call(f"{first.url}/v1/completions", body, named).status == 200 for _ in range(3))

    admitted = len(fill_by_one(first.url)) + sum(map(admits, range(2 * admitted_alone)))
    assert 0.75 * admitted_alone <= admitted <= 1.25 * admitted_alone

    def demands():
        return [metric(router.url, "warmturn_gate_demand") for router in (first, second)]

    eventually(lambda: min(demands()) > 0.9)
    with ExitStack() as newcomers:
        for name in islice(sessions_of(first.url, first.url), admitted_alone):
            asked = send(f"{second.url}/v1/completions", turn(name, SESSION_TOKENS), {"x-session-id": name})
            newcomers.enter_context(closing(asked))
        eventually(lambda: min(demands()) > 1.7)
        assert demands()[0] == pytest.approx(demands()[1], rel=0.1)
        assert metric(second.url, "warmturn_gate_waiting_sessions") == 0
    assert_idle(first)


def test_a_teams_share_is_of_all_routers_together(host, tmp_path):
    worker = host.timed_worker(max_cache_tokens=WORKER_TOKENS)
    first, second = hosted_routers(host, 2, [worker], teams=teams_file(tmp_path, "a", "b"))

    def status(name, team):
        named = NO_WAIT | key_of(team) | {"x-session-id": name}
        return call(f"{first.url}/v1/completions", turn(name, SESSION_TOKENS), named).status

    def is_refused(name):
        return any(status(name, "a") == 503 for _ in range(3))

    next(filter(is_refused, sessions_of(first.url, first.url)))
    eventually(lambda: metric(second.url, "warmturn_gate_demand") > 1)
    names = sessions_of(second.url, first.url)
    assert [status(next(names), team) for team in "ba"] == [200, 503]


def test_full_routers_do_not_wait_for_each_other(host):
    routers = hosted_routers(host, 2, [ScriptedWorker(host, prefill_s=0.02)], max_concurrent_requests=1, gate=False)
    crossed = [(asked, owner) for asked in routers for owner in routers if asked is not owner]
    turns = [(asked.url, name) for asked, owner in crossed for name in islice(sessions_of(owner.url, asked.url), 4)]
    replies = at_once(lambda each: AgentThread(each[1], headers={"x-session-id": each[1]}).ask(each[0]), turns)
    assert all(map(is_whole, replies))
    for router in routers:
        assert_idle(router)
        assert router.limits.relayed_count == 0


def test_a_large_body_is_forwarded_and_has_one_id_in_the_owners_log(host, logged):
    first, second = hosted_routers(host, 2, [ScriptedWorker(host)])
    body = {"messages": [{"role": "user", "content": "x" * 3 * 2**20}]}
    replies = [call(router.url + PATHS["chat"], body) for router in (first, second)]
    assert router_of(replies[0]) == router_of(replies[1])
    assert [line["request_id"] for line in logged(2)] == [reply.headers["x-request-id"] for reply in replies]


def test_routers_that_disagree_forward_only_once(host):
    """The last is on the second's list, and not on the first's."""
    worker = ScriptedWorker(host)
    ports = [free_port() for _ in range(3)]
    urls = tuple(f"http://127.0.0.1:{port}" for port in ports)
    for port, listed in zip(ports, (urls[:2], urls[1:], urls[1:]), strict=True):
        host.router(direct=[worker], port=port, peer_url=listed, admin_key="admin")
    next(sessions_of(urls[1], urls[0]))
    next(sessions_of(urls[2], urls[1]))
    replies = [call(f"{urls[0]}/v1/completions", b"[]", {"x-session-id": f"s{number}"}) for number in range(40)]
    assert set(map(router_of, replies)) == set(map(id_of, urls[:2]))


def test_only_a_router_with_the_admin_key_gets_turns_and_no_other_is_shown_it(host, caplog):
    worker = host.timed_worker()
    seen = []

    async def note(request):
        seen.append(repr(dict(request.headers)).encode() + await request.read())
        return await fixed("{}")(request)

    stranger = host.mock({"/{path:.*}": note})
    rival = host.router(direct=[worker], peer_url=(stranger.url,), admin_key="other-secret")
    with caplog.at_level(logging.WARNING):
        router = host.router(direct=[worker], peer_url=(stranger.url, rival.url), admin_key="own-secret")
    assert f"the router at {rival.url} is down: it has another admin key" in caplog.text
    assert f"the router at {stranger.url} is down: it is no warmturn router" in caplog.text
    assert {router_of(complete(router.url, "x", session=f"s{number}", headers=KEY)) for number in range(8)} == {
        id_of(router.url)
    }
    assert seen
    assert not any(b"secret" in each or b"key-a" in each for each in seen)


def test_a_new_router_learns_a_journal_of_many_pages(host, monkeypatch):
    monkeypatch.setattr("warmturn.gateway.peers.journal._PAGE_BYTES", 2048)
    monkeypatch.setattr("warmturn.gateway.peers.journal.MAX_BYTES", 8 * 1100)
    worker = ScriptedWorker(host)
    port = free_port()
    options = {"direct": [worker], "peer_url": (f"http://127.0.0.1:{port}",), "admin_key": "admin"}
    first = host.router(port=port, **options)
    for name in "abcdefghijkl":
        AgentThread(name, headers={"x-session-id": name}).ask(first.url)
    assert_idle(first)
    conversations = host.router(**options).core.conversations
    assert "".join(name for name in "abcdefghijkl" if conversations.get(name)) == "efghijkl"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"peer_url": ("http://127.0.0.1:1",)}, "by --admin-key"),
        ({"peer_selector": " ", "admin_key": "admin"}, "is empty"),
        ({"peer_selector": "a=b", "peer_url": ("http://127.0.0.1:1",)}, "takes the place of"),
        ({"peer_url": ("router-0",), "admin_key": "admin"}, "is not a URL"),
        ({"peer_url": 65 * ("http://127.0.0.1:1",), "admin_key": "admin"}, "64 times"),
    ],
)
def test_peers_that_cannot_work_are_refused(host, options, cause):
    with pytest.raises(UsageError, match=cause):
        host.router(direct=[ScriptedWorker(host)], **options)
