"""A router whose fleet is full, and the room that another worker brings."""

import time
from contextlib import ExitStack, closing, contextmanager

from support.gateways import ADMIN
from support.http import call, eventually, send
from support.threads import metric

NO_WAIT = {"x-warmturn-no-wait": "true"}
FOLLOW_UPS = 2
# The gate renews its limits four times a second.
RENEWAL_S = 0.3


def turn(session, tokens, **fields):
    """A completion whose token ids no other session has. A longer one continues a shorter."""
    opening = list(session.encode())
    return {"prompt": opening + [0] * (tokens - len(opening)), "max_tokens": 1} | fields


def keep_residents(monkeypatch):
    """In this process, a silent session keeps its room for the whole test."""
    monkeypatch.setattr("warmturn.routing.horizon.GUESS_FACTOR", 1e6)


def fill(url, body_of, headers=None):
    """Starts sessions until the gate lets no more in, and returns their names."""
    residents = []
    for number in range(200):
        name = f"resident-{number}"
        named = {"x-session-id": name} | NO_WAIT | (headers or {})
        reply = call(f"{url}/v1/completions", body_of(name), named)
        if reply.status == 503:
            # The limits that refused it may be from before the last residents came, and new ones may have room.
            time.sleep(RENEWAL_S)
            reply = call(f"{url}/v1/completions", body_of(name), named)
        if reply.status == 503:
            return residents
        assert reply.status == 200, reply.content
        # The gate keeps no room for sessions that never pause and go on.
        time.sleep(0 if residents else 0.2)
        for _ in range(FOLLOW_UPS):
            assert call(f"{url}/v1/completions", body_of(name), named).status == 200
        residents.append(name)
    raise AssertionError("the gate never closed")


def add_worker(url, worker):
    assert call(f"{url}/workers", {"url": worker.url}, ADMIN).status == 200


def until_waiting(url, sessions):
    eventually(lambda: metric(url, "warmturn_gate_waiting_sessions") == sessions)


@contextmanager
def stalled_uploads(router, count):
    """Each takes a place among the requests."""
    requests = router.limits.requests
    eventually(lambda: requests.taken == router.gating.held_count)
    before = requests.taken
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(closing(send(f"{router.url}/v1/completions", b"{", {"Content-Length": "2"})))
        eventually(lambda: requests.taken == before + count)
        yield
    eventually(lambda: requests.taken <= before)
