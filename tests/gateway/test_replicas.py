"""Several routers, as real processes."""

import gzip
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle, islice

import pytest
from support.gateways import ADMIN
from support.http import call, complete, eventually, info, send
from support.replicas import KEY, RouterProcesses, id_of, open_stream, router_of, sessions_of
from support.scripted import MODEL, ScriptedWorker
from support.teams import key_of, teams_file
from support.threads import MARK, PATHS, AgentThread, is_whole, metric, prose, streamed_text

from warmturn.gateway.peers.group import EXCHANGE_S

SYSTEM = prose("system", 3_000)


@pytest.fixture(scope="module")
def workers(module_host):
    return [ScriptedWorker(module_host) for _ in range(3)]


@pytest.fixture(scope="module")
def urls(workers, tmp_path_factory):
    teams = teams_file(tmp_path_factory.mktemp("teams"), "a", "b")
    with RouterProcesses(3, workers, "--teams", teams) as routers:
        yield routers.start().urls


def holders(workers, thread):
    return [worker for worker in workers if any(f"{thread.name}/0" in turn.prompt for turn in worker.turns)]


def mark_last(body):
    (body.get("messages") or body["input"])[-1]["content"][-1].update(MARK)


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("is_named", [True, False], ids=["named", "unnamed"])
def test_sprayed_turns_keep_one_router_and_one_worker(urls, workers, api, is_named):
    owners = set()
    for number in range(16):
        name = f"sprayed-{api}-{is_named}-{number}"
        named = {"x-session-id": name} if is_named else {}
        thread = AgentThread(name, api, KEY | named, mark_last, SYSTEM, stream=bool(number % 2))
        replies = [thread.ask(url) for url in urls]
        assert all(map(is_whole, replies))
        (owner,) = set(map(router_of, replies))
        owners.add(owner)
        assert len(holders(workers, thread)) == 1
    assert len(owners) > 1


def test_a_relayed_answer_is_the_owners_own(urls, workers):
    named = KEY | {"x-session-id": next(sessions_of(urls[0], urls[0])), "anthropic-beta": "b"}
    body = {"model": MODEL, "messages": [{"role": "user", "content": "é"}], "stream": True}
    straight = call(urls[0] + PATHS["chat"], body, named)
    zipped = gzip.compress(json.dumps(body).encode())
    relayed = call(urls[1] + PATHS["chat"], zipped, named | {"Content-Encoding": "gzip"})
    assert streamed_text(relayed) == streamed_text(straight) != ""
    assert len(relayed.events) == len(straight.events)
    assert sorted(map(str.lower, relayed.headers)) == sorted(map(str.lower, straight.headers))
    first, second = (turn for worker in workers for turn in worker.turns if turn.headers.get("anthropic-beta") == "b")
    assert (first.body, first.headers.keys()) == (second.body, second.headers.keys())


@pytest.mark.parametrize("name", ["é", "a\tb", "\xff\xfe"])
def test_a_session_with_an_odd_name_is_one_session(urls, workers, name):
    thread = AgentThread(f"odd-{name.encode().hex()}", headers=KEY | {"x-session-id": name})
    assert len({router_of(thread.ask(url)) for url in urls}) == 1
    (worker,) = holders(workers, thread)
    assert len({turn.headers["x-session-id"] for turn in worker.turns[-3:]}) == 1


@pytest.mark.parametrize(
    ("parent", "child"),
    [
        ({"x-session-id": "P"}, {"x-session-id": "P-child", "x-parent-session-id": "P"}),
        ({"x-claude-code-session-id": "P"}, {"x-claude-code-session-id": "P", "x-claude-code-agent-id": "child"}),
        ({"session-id": "P", "thread-id": "P"}, {"session-id": "P", "thread-id": "P-child"}),
        ({"thread-id": "P"}, {"thread-id": "P-child", "x-codex-parent-thread-id": "P"}),
    ],
)
def test_a_sub_agent_goes_with_its_parent(urls, parent, child):
    def owner(url, named, number):
        named = {name: value.replace("P", f"parent-{number}") for name, value in named.items()}
        return router_of(call(f"{url}/v1/completions", b"[]", KEY | named))

    assert all(owner(urls[0], parent, number) == owner(urls[1], child, number) for number in range(12))


def test_a_stored_response_is_continued_by_the_router_that_knows_it(urls, workers):
    replies = []
    for url in islice(cycle(urls), 4):
        previous = {"previous_response_id": replies[-1].json["id"]} if replies else {}
        replies.append(call(url + PATHS["responses"], {"model": MODEL, "input": f"Go on, {url}", **previous}, KEY))
    assert len(set(map(router_of, replies))) == 1
    assert not any(path.startswith("/v1/responses/") for worker in workers for path in worker.other_calls)
    assert [call(f"{url}/v1/responses/{replies[0].json['id']}", None, KEY).json for url in urls] == 3 * [
        replies[0].json
    ]


def test_a_forwarded_turn_is_counted_once_and_for_its_own_team(urls):
    named = key_of("b") | {"x-session-id": next(sessions_of(urls[2], urls[0]))}
    relayed = metric(urls[0], "warmturn_forwarded_total", outcome="relayed")
    assert is_whole(AgentThread("counted", headers=named).ask(urls[0]))
    eventually(lambda: [metric(url, "warmturn_team_requests_total", team="b") for url in urls] == [0, 0, 1])
    assert metric(urls[0], "warmturn_forwarded_total", outcome="relayed") == relayed + 1


@pytest.mark.parametrize("signature", ["", "admin", "0" * 64, "é"])
def test_a_client_cannot_pose_as_a_peer(urls, signature):
    posed = {"x-warmturn-peer-signature": signature}
    assert call(urls[0] + PATHS["chat"], {"model": MODEL, "messages": []}, KEY | posed).status == 403
    assert [call(f"{urls[0]}/peers/v1/report", b"x", key | posed).status for key in ({}, KEY, ADMIN)] == [403] * 3


@pytest.mark.parametrize("messages", [None, 3, [], [3], [{"role": []}], {"a": 1}, "text", [{"role": "system"}]])
def test_odd_messages_are_left_for_the_owner_to_judge(urls, workers, messages):
    assert (
        len({router_of(call(url + PATHS["chat"], {"model": "none", "messages": messages}, KEY)) for url in urls}) == 1
    )
    assert call(urls[0] + PATHS["chat"], {"model": "none", "messages": messages}, KEY).status == 404


def test_a_client_that_leaves_ends_its_turn_at_the_owner(urls, workers, monkeypatch):
    for worker in workers:
        monkeypatch.setattr(worker, "token_s", 60)
    with open_stream(urls[1], next(sessions_of(urls[0], urls[0]))) as connection:
        assert connection.getresponse().status == 200
    eventually(lambda: not any(worker.running for worker in workers))


def test_a_lost_router_loses_only_its_open_streams(host):
    """These workers cannot say which sessions they have."""
    workers = [ScriptedWorker(host) for _ in range(3)]
    # Their prefills take no time, so `cost` would leave a worker on which the lost router last had a stream.
    with RouterProcesses(2, workers, "--policy=sticky") as routers, ThreadPoolExecutor() as pool:
        lost, left = routers.start().urls
        names = list(islice(sessions_of(lost, left), 8))
        threads = [AgentThread(name, headers={"x-session-id": name}) for name in names]
        for thread in threads:
            thread.ask(left)
        time.sleep(4 * EXCHANGE_S)
        for worker in workers:
            worker.token_s = 0.3
        begun, waiting, *idle = threads
        with closing(send(left + PATHS["chat"], begun.body(), begun.headers)) as connection:
            stream = connection.getresponse()
            waiting.fields["stream"] = False
            whole = pool.submit(waiting.ask, left)
            eventually(lambda: sum(worker.running for worker in workers) == 2)
            for worker in workers:
                worker.token_s = 0
            routers.kill(0)
            assert b"failed: it closed the connection" in stream.read()
        assert is_whole(whole.result())
        assert all(is_whole(thread.ask(left)) for thread in reversed(idle))

        routers.start(0)
        assert all(is_whole(thread.ask(lost)) for thread in idle)
        routers.kill(1)
        assert all(is_whole(thread.ask(lost)) for thread in (waiting, begun))
        assert [len(holders(workers, thread)) for thread in threads] == [1] * len(threads)


def test_a_drop_frees_pages_when_a_conversation_has_changed_router(host):
    old, new = host.timed_worker(), host.timed_worker()
    with RouterProcesses(2, [old, new]) as routers:
        first, second = routers.start().urls
        session = next(sessions_of(first, first))
        prompt = list(range(1000, 1800))
        for _ in range(5):
            prompt += [7] * 16
            complete(second, prompt, 1, session, {"x-smg-target-worker": "0"})
        routers.processes[0].terminate()
        assert routers.processes.pop(0).wait(30) == 0

        # The second router's first worker is the first one's second.
        moved = complete(second, [*prompt, 8], 1, session, {"x-smg-target-worker": "0"})
        assert (moved.route, moved.cached_tokens) == ("move", len(prompt))
        eventually(lambda: info(old.url)["pages"]["cached"] == 0)


def test_a_frozen_router_and_a_draining_one_are_passed_over(host):
    worker = ScriptedWorker(host)
    with RouterProcesses(2, [worker]) as routers:
        owner, other = routers.start().urls
        thread = AgentThread("s", headers={"x-session-id": next(sessions_of(owner, other))})
        routers.processes[0].send_signal(signal.SIGSTOP)
        assert router_of(thread.ask(other)) == id_of(other)
        assert metric(other, "warmturn_routers_up") == 1
        routers.processes[0].send_signal(signal.SIGCONT)
        eventually(lambda: router_of(thread.ask(other)) == id_of(owner), interval_s=0.1)

        worker.token_s = 0.1
        with closing(send(other + PATHS["chat"], thread.body(), thread.headers)) as connection:
            stream = connection.getresponse()
            routers.processes[0].terminate()
            eventually(lambda: call(f"{owner}/readyz").status == 503)
            reply = thread.ask(other)
            assert (is_whole(reply), router_of(reply)) == (True, id_of(other))
            assert stream.read().rstrip().endswith(b"[DONE]")
