"""Real coding agents, through the router to scripted workers, in a network namespace with no way out.

support/agent_clients.py says how they are found.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from support import agent_clients, session_files
from support.full_fleets import add_worker, fill, keep_residents, stalled_uploads
from support.hosting import Host
from support.http import eventually
from support.namespaces import on_private_network
from support.orchard import CLIENTS, MAIN_REPORT, MAIN_TASK, SUB_REPORT, plant_orchard
from support.scripted import ScriptedWorker, scripted_fleet
from support.threads import prose

from warmturn.routing.gate import Gate, Patience
from warmturn.trace.load import load_trace

pytestmark = pytest.mark.timeout(300)


# The engines spell chat alike, and OpenCode is slow to start.
@pytest.mark.parametrize(
    ("client", "engine"),
    [("claude", "vllm"), ("claude", "sglang"), ("codex", "vllm"), ("codex", "sglang"), ("opencode", "vllm")],
)
def test_a_tool_loop_with_a_sub_agent_keeps_each_conversation_with_its_cache(client, engine, tmp_path):
    variable, run_client, model_class = CLIENTS[client]
    command = agent_clients.find_client(variable, client)
    model = model_class(plant_orchard(tmp_path / "project"))

    def work(_):
        with Host() as host:
            router, workers = scripted_fleet(host, 4, engine, script=model, prefill_s_per_token=2e-5)
            return run_client(command, router.url, MAIN_TASK, tmp_path), workers

    printed, workers = on_private_network([], work)

    assert MAIN_REPORT in printed
    main, sub = model.conversations["main"], model.conversations["sub"]
    assert all(f"Row 299 has {name}." in main[-1].prompt for name in ("apples", "pears", "plums"))
    assert all(f"Row 299 has {name}." in sub[-1].prompt for name in ("quinces", "medlars"))
    assert SUB_REPORT in main[-1].prompt
    for turns in (main, sub):
        homes = [worker for worker in workers if any(turn in worker.turns for turn in turns)]
        assert len(homes) == 1
        for before, turn in pairwise(turns):
            assert turn.cached_tokens >= 0.98 * before.prompt_tokens
        assert len({turn.headers["x-session-id"] for turn in turns}) == 1
    assert main[0].headers["x-session-id"] != sub[0].headers["x-session-id"]


@pytest.fixture
def arrivals(monkeypatch):
    """The session and the parent of each turn with tools that reaches the gate. A title's prompt is far shorter."""
    seen = []
    arrive = Gate.arrive

    def noting(gate, turn, now_s, parent_session, patience, team):
        if patience is not Patience.LEAVES and turn.prompt.tokens > 2_000:
            seen.append((turn.conversation.session.name, parent_session))
        return arrive(gate, turn, now_s, parent_session, patience, team)

    monkeypatch.setattr(Gate, "arrive", noting)
    return seen


@pytest.mark.parametrize(("client", "opening_requests"), [("claude", 1), ("codex", 1), ("opencode", 2)])
def test_a_client_that_is_refused_comes_back_and_names_its_sub_agents_parent(
    client, opening_requests, arrivals, tmp_path, monkeypatch
):
    """First the router is full, then the fleet is, and then a worker joins."""
    monkeypatch.setattr("warmturn.routing.gate.HOLD_S", 0.5)
    monkeypatch.setattr("warmturn.routing.waiting_line.MAX_RETRY_AFTER_S", 2)
    monkeypatch.setattr("support.scripted.CAPACITY_TOKENS", 200_000)
    keep_residents(monkeypatch)
    variable, run_client, model_class = CLIENTS[client]
    command = agent_clients.find_client(variable, client)
    model = model_class(plant_orchard(tmp_path / "project"))
    options = {"admin_key": "admin", "max_concurrent_requests": 8, "max_queued_requests": 0}

    def work(_):
        with Host() as host, ThreadPoolExecutor(1) as thread:
            router, _ = scripted_fleet(host, 1, router_options=options, script=model)
            fill(router.url, lambda name: {"prompt": prose(name, 80_000)})
            with stalled_uploads(router, 8):
                printed = thread.submit(run_client, command, router.url, MAIN_TASK, tmp_path)
                eventually(lambda: printed.done() or router.limits.turned_away_count >= opening_requests, 120)
            eventually(lambda: printed.done() or len(arrivals) >= 2, 120)
            assert not model.conversations
            add_worker(router.url, ScriptedWorker(host, script=model))
            return printed.result()

    assert MAIN_REPORT in on_private_network([], work)
    main, sub = dict(arrivals)
    assert arrivals[:2] == [(main, None)] * 2
    assert set(arrivals) == {(main, None), (sub, main)}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("client", CLIENTS)
def test_a_clients_own_files_have_the_turns_that_the_worker_saw(client, tmp_path):
    command = agent_clients.find_client(CLIENTS[client][0], client)
    seen = session_files.record(client, command, tmp_path)
    session_files.assert_has_turns_seen(load_trace(tmp_path), seen)
