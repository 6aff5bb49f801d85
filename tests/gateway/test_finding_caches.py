"""Usage, KV events and the workers' own lists correct what the router believes."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from uuid import uuid4

import msgspec
import pytest
import zmq
from aiohttp import web
from support.gateways import engine, states, worker_of
from support.http import call, complete, eventually
from support.mocks import fixed

from warmturn.common.network import free_port
from warmturn.wire.events import END_OF_REPLAY


def lost_tokens(router, name):
    return router.core.conversations.get(name).lost_tokens


def test_the_length_of_text_is_learnt_from_usage(host):
    """These workers have a token for each byte, where the router starts by taking four bytes for one."""
    router = host.router([host.timed_worker()], [host.timed_worker()], threshold=2500)
    routes = [complete(router.url, letter * 6000, session=letter).route for letter in "abcdef"]
    assert (routes[0], routes[-1]) == ("direct", "prefill")


def test_events_tell_of_an_eviction_that_other_traffic_caused(host):
    decode = host.timed_worker(kv_events_port=0, max_cache_tokens=1000)
    router = host.router([host.timed_worker()], [decode], threshold=200)
    complete(router.url, [1] * 600, session="s")
    # A subscriber misses what is published while it connects, until a later event shows the gap.
    eventually(lambda: complete(decode.url, uuid4().hex[:17], 1) and lost_tokens(router, "s") is not None)
    complete(decode.url, [2] * 900)
    eventually(lambda: lost_tokens(router, "s"))
    assert complete(router.url, [1] * 620, session="s").headers["x-warmturn-reason"] == "reseed"


@pytest.mark.parametrize("is_named", [True, False])
def test_after_a_restart_sessions_find_their_warm_workers(host, is_named):
    workers, names = [host.timed_worker() for _ in range(3)], "abcdef"

    def turn(router, name, length):
        return complete(router.url, "shared " * 50 + name * length, session=name if is_named else None)

    earlier = host.router(direct=workers, mechanism="pd-colo")
    homes = {name: worker_of(turn(earlier, name, 300)) for name in names}
    earlier.stop()
    router = host.router(direct=workers, mechanism="pd-colo")
    replies = {name: turn(router, name, 400) for name in reversed(names)}
    assert {name: worker_of(reply) for name, reply in replies.items()} == homes
    assert min(reply.cached_tokens for reply in replies.values()) >= 640


class Publisher:
    """vLLM's sockets, with batches that can be withheld."""

    def __init__(self, context):
        self.live, self.replays, self.kept = context.socket(zmq.XPUB), context.socket(zmq.ROUTER), []
        ports = [each.bind_to_random_port("tcp://127.0.0.1") for each in (self.live, self.replays)]
        self.live.rcvtimeo = self.replays.rcvtimeo = 20_000
        self.described = {"0": {"endpoint": f"tcp://*:{ports[0]}", "replay_endpoint": f"tcp://*:{ports[1]}"}}

    def publish(self, kind, *hashes, is_heard=True, **fields):
        event = {"type": kind, "block_hashes": hashes, "block_size": 500, "token_ids": [7], "medium": "GPU", **fields}
        self.kept.append([b"", len(self.kept).to_bytes(8, "big"), msgspec.msgpack.encode([time.time(), [event], 0])])
        if is_heard:
            self.live.send_multipart(self.kept[-1])

    def replay(self, oldest=0):
        asker, _, first = self.replays.recv_multipart()
        for frames in [*self.kept[max(oldest, int.from_bytes(first, "big")) :], [b"", END_OF_REPLAY, b""]]:
            self.replays.send_multipart([asker, b"", *frames])


@pytest.fixture
def followed(host):
    """A router that has learnt the session `s` from events older than itself."""
    context = zmq.Context()
    publisher = Publisher(context)
    publisher.publish("BlockStored", 1, 2, 3, session_id="s", is_heard=False)
    workers = [engine(host, "vllm"), engine(host, "vllm", pages={"/kv_event_sources": fixed(publisher.described)})]
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(host.router, direct=workers)
        publisher.replay()
    publisher.live.recv()
    yield starting.result(), publisher
    context.destroy(0)


def test_a_new_router_learns_sessions_from_replayed_events(followed):
    assert (
        worker_of(call(f"{followed[0].url}/v1/completions", {"prompt": "x" * 6000}, {"x-session-id": "s"}))
        == "direct-1"
    )


def test_a_gap_is_filled_from_the_replay_socket_and_garbage_is_passed_over(followed):
    router, publisher = followed
    publisher.publish("BlockRemoved", 3, is_heard=False)
    publisher.live.send_multipart([b"", b"\0", b"garbage"])
    publisher.publish("BlockRemoved", 2)
    publisher.replay()
    eventually(lambda: lost_tokens(router, "s") == 1000)


def test_blocks_of_no_session_count_for_one_that_goes_on_from_them_and_copies_misplace_none(followed):
    router, publisher = followed
    publisher.publish("BlockStored", 11, 12, 13, 14, 15, 16, block_size=64)
    # So vLLM's host tier tells of a copy.
    publisher.publish("BlockStored", 15, block_size=0, medium="CPU")
    publisher.publish("BlockStored", 21, parent_block_hash=15, block_size=64, session_id="s")
    publisher.publish("BlockRemoved", 21, 16, 15, 14, 13)
    eventually(lambda: lost_tokens(router, "s") == 4 * 64)


def test_after_a_gap_that_cannot_be_filled_nothing_is_taken_for_certain(followed):
    router, publisher = followed
    publisher.publish("BlockRemoved", 3)
    eventually(lambda: lost_tokens(router, "s") == 500)
    publisher.publish("BlockRemoved", 2, is_heard=False)
    publisher.publish("BlockRemoved", 99)
    publisher.replay(oldest=3)
    eventually(lambda: lost_tokens(router, "s") is None)


@pytest.mark.parametrize(("disk_tokens", "lost"), [(10**6, 1000), (0, None)])
def test_what_is_left_only_on_a_disk_that_the_router_knows_of_has_left_memory(followed, disk_tokens, lost):
    router, publisher = followed
    router.core.update_worker(replace(router.core.workers.specs["direct-1"], disk_capacity_tokens=disk_tokens))
    publisher.publish("BlockStored", 1, 2, 3, medium="STORAGE")
    publisher.publish("BlockRemoved", 2, 3)
    publisher.publish("BlockRemoved", 99, is_heard=False)
    publisher.publish("BlockRemoved", 99)
    # Its asking for the gap shows that it has taken all before that.
    publisher.replay()
    assert lost_tokens(router, "s") == lost


@pytest.mark.parametrize("kind", ["AllBlocksCleared", "BlockRemoved"])
def test_a_flush_or_numbers_that_start_again_mean_an_empty_cache(followed, kind):
    router, publisher = followed
    if kind == "BlockRemoved":
        publisher.kept.clear()
    publisher.publish(kind, 99)
    eventually(lambda: router.core.conversations.get("s").is_lost)


@pytest.mark.parametrize("page", ["/v1/models", "/metrics", "/kv_event_sources"])
def test_a_page_that_a_healthy_worker_fails_to_give_changes_nothing(host, page):
    pages = {
        "/v1/models": fixed({"data": [{"id": "m", "owned_by": "vllm"}]}),
        "/metrics": fixed("process_start_time_seconds 5\n"),
        "/kv_event_sources": fixed({"0": {"endpoint": f"tcp://*:{free_port()}"}}),
    }
    failures, is_failing = [], False

    async def flaky(request):
        return (failures.append(1) or web.Response(status=500)) if is_failing else await pages[page](request)

    router = host.router(direct=[engine(host, "vllm", pages=pages | {page: flaky})], health_interval_s=0.01)
    call(f"{router.url}/v1/completions", {"prompt": "x" * 6000}, {"x-session-id": "s"})
    is_failing = True
    eventually(lambda: len(failures) > 2)
    assert states(router.url) == {"direct-0": "up"}
    assert lost_tokens(router, "s") is None
