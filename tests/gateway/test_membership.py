"""Starting with no worker, and following a source that says which there are."""

import asyncio
import logging
import queue

import pytest
from support.gateways import ADMIN, assert_idle, states, worker_of
from support.http import call, complete, eventually
from support.replicas import open_stream
from support.scripted import ScriptedWorker
from support.threads import AgentThread, is_whole, metric

from warmturn.common.network import free_port
from warmturn.gateway.dialects.base import ServerAddress
from warmturn.routing.model import Role


class Listing:
    name = "the test"

    def __init__(self):
        self._sets = queue.SimpleQueue()

    def tell(self, ready=(), unready=(), role=Role.DIRECT):
        self._sets.put({ServerAddress(role, each.url): each in ready for each in (*ready, *unready)})

    async def watch(self):
        while True:
            while self._sets.empty():  # noqa: ASYNC110 (the test's own thread fills it)
                await asyncio.sleep(0.005)
            yield self._sets.get()


@pytest.fixture
def listing(monkeypatch):
    source = Listing()

    async def chosen(*settings):
        return source

    monkeypatch.setattr("warmturn.gateway.server._membership_source", chosen)
    return source


def probes(router):
    return [call(router.url + path).status for path in ("/livez", "/readyz", "/health")]


def test_a_router_starts_before_its_workers_and_shows_which_is_silent(host, caplog):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    router = host.router(direct_url=(url,), api_key="key", admin_key="admin", health_interval_s=0.05)
    keyed = {"Authorization": "Bearer key"}
    assert probes(router) == [200, 503, 503]
    assert call(f"{router.url}/v1/completions", {"prompt": "x"}, keyed).status == 503
    assert call(f"{router.url}/v1/models", None, keyed).json["data"] == []
    (entry,) = call(f"{router.url}/workers", None, ADMIN).json["workers"]
    assert (entry["state"], entry["model"], url in entry["trouble"]) == ("down", None, True)
    assert f"direct-0 is down: no worker answers at {url}" in caplog.text
    assert b'warmturn_worker_up{model="",worker="direct-0"} 0.0' in call(f"{router.url}/metrics").content
    host.timed_worker(port=port)
    eventually(lambda: probes(router) == [200, 200, 200])
    complete(router.url, "x", headers=keyed)
    router.limits.is_draining = True
    assert probes(router) == [200, 503, 503]


def test_a_name_is_never_given_again_and_a_removal_is_logged(host, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "warmturn")
    router, worker = host.router(admin_key="admin"), host.timed_worker()
    for name in ("direct-0", "direct-1"):
        call(f"{router.url}/workers", {"url": worker.url}, ADMIN)
        assert worker_of(complete(router.url, "x")) == name
        call(f"{router.url}/workers/{name}", headers=ADMIN, method="DELETE")
        eventually(lambda: not states(router.url))
        assert f"{name}, at {worker.url}, is removed: an operator asked" in caplog.text
    assert metric(router.url, "warmturn_requests_total") == 2
    monkeypatch.setattr("warmturn.gateway.metrics._GONE_WORKER_S", 0)
    assert metric(router.url, "warmturn_requests_total") == 0


def test_members_join_and_leave_without_waiting_for_a_health_check(host, listing, caplog):
    caplog.set_level(logging.INFO, "warmturn")
    old, new = ScriptedWorker(host), ScriptedWorker(host)
    listing.tell([old])
    router = host.router(admin_key="admin", health_interval_s=600)
    assert states(router.url) == {"direct-0": "up"}
    listing.tell([new])
    eventually(lambda: states(router.url) == {"direct-1": "up"}, 5)
    assert f"direct-0, at {old.url}, is removed: the test no longer lists it" in caplog.text
    listing.tell([new], role=Role.DECODE)
    eventually(lambda: states(router.url) == {"decode-0": "up"}, 5)


def test_an_unready_member_ends_its_turns_takes_no_more_and_keeps_its_sessions(host, listing):
    first, second = ScriptedWorker(host, token_s=0.03), ScriptedWorker(host)
    listing.tell([first], unready=[second])
    router = host.router(admin_key="admin", health_interval_s=0.05, policy="cost")
    thread = AgentThread("t")
    with thread.running(router.url):
        listing.tell([second], unready=[first])
        eventually(lambda: states(router.url) == {"direct-0": "down", "direct-1": "up"})
    assert is_whole(thread.replies[0])
    assert {worker_of(AgentThread(name).ask(router.url)) for name in "abc"} == {"direct-1"}
    listing.tell([first, second])
    eventually(lambda: states(router.url)["direct-0"] == "up")
    assert worker_of(thread.ask(router.url)) == "direct-0"


def test_a_member_that_is_listed_again_while_it_drains_stays(host, listing):
    worker = ScriptedWorker(host, token_s=60)
    listing.tell([worker])
    router = host.router(admin_key="admin")
    with open_stream(router.url, "s") as connection:
        connection.getresponse()
        listing.tell([])
        eventually(lambda: states(router.url) == {"direct-0": "draining"})
        listing.tell([worker])
        eventually(lambda: states(router.url) == {"direct-0": "up"}, 2)
    assert_idle(router)
    worker.token_s = 0
    assert worker_of(AgentThread("t").ask(router.url)) == "direct-0"
    listing.tell([])
    eventually(lambda: not states(router.url))


@pytest.mark.parametrize(("method", "path"), [("DELETE", ""), ("POST", "/drain")])
@pytest.mark.parametrize("is_operator_first", [True, False])
def test_being_listed_again_undoes_nothing_that_an_operator_did(host, listing, method, path, is_operator_first):
    worker, other = ScriptedWorker(host, token_s=60), ScriptedWorker(host)
    listing.tell([worker])
    router = host.router(admin_key="admin")

    def as_operator():
        call(f"{router.url}/workers/direct-0{path}", headers=ADMIN, method=method)

    def as_source():
        listing.tell([], unready=[other])
        eventually(lambda: "direct-1" in states(router.url))

    with open_stream(router.url, "s") as connection:
        connection.getresponse()
        for step in (as_operator, as_source) if is_operator_first else (as_source, as_operator):
            step()
        listing.tell([worker, other])
        eventually(lambda: states(router.url) == {"direct-0": "draining", "direct-1": "up"})


def test_a_member_that_does_not_belong_is_listed_as_down_and_stops_nothing(host, listing):
    listing.tell([host.timed_worker(), host.timed_worker(worker_api_key="other")])
    router = host.router(admin_key="admin")
    sound, stray = call(f"{router.url}/workers", None, ADMIN).json["workers"]
    assert (sound["state"], stray["state"], "answers 401" in stray["trouble"]) == ("up", "down", True)


def test_a_silent_source_does_not_keep_the_router_from_starting(host, listing, monkeypatch):
    monkeypatch.setattr("warmturn.gateway.membership._FIRST_ANSWER_S", 0.01)
    router = host.router(admin_key="admin")
    assert probes(router) == [200, 503, 503]
    listing.tell([ScriptedWorker(host)])
    eventually(lambda: probes(router) == [200, 200, 200])
