"""Knowing a conversation, and recording it."""

import json
import logging
from collections import Counter

import pytest
from support.gateways import assert_idle, mock_worker, worker_of
from support.http import call, complete
from support.mocks import fixed

from warmturn.common.errors import UsageError
from warmturn.trace.load import load_trace
from warmturn.trace.profile import profile_of

SYSTEM = {"role": "system", "content": "You are a careful agent. " * 820}


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def four_workers(host):
    like = host.timed_worker()
    return host.router(direct=[mock_worker(host, like, fixed({})) for _ in range(4)], mechanism="pd-colo")


@pytest.mark.parametrize("turn_bytes", [1, 2000])
@pytest.mark.parametrize("is_named", [False, True])
def test_conversations_that_share_a_system_prompt_spread_evenly_and_stay(four_workers, is_named, turn_bytes):
    """sglang 26263, where only the first message was looked at"""

    def converse(number):
        messages, headers = [SYSTEM], {"x-session-id": str(number)} if is_named else {}
        for _ in range(4):
            messages.append(user(f"{number:x}" * turn_bytes))
            yield worker_of(call(f"{four_workers.url}/v1/chat/completions", {"messages": messages}, headers))
            messages.append({"role": "assistant", "content": "Done."})

    conversations = list(map(converse, range(16)))
    firsts = list(map(next, conversations))
    homes = [{first, *rest} for first, rest in zip(firsts, conversations, strict=True)]
    assert [len(home) for home in homes] == [1] * 16
    assert set(Counter(firsts).values()) == {4}


def test_a_sub_agent_is_a_session_of_its_own(four_workers):
    parent = {"x-claude-code-session-id": "s"}
    codex = {"session-id": "c"}
    senders = [parent, parent | {"x-claude-code-agent-id": "a"}, codex | {"thread-id": "1"}, codex | {"thread-id": "2"}]
    homes = [worker_of(call(f"{four_workers.url}/v1/messages", {"messages": []}, each)) for each in senders * 2]
    assert (len(set(homes)), homes[:4]) == (4, homes[4:])


def test_an_anthropic_history_matches_through_its_billing_line_and_cache_marks(four_workers):
    def turn(number, texts):
        blocks = [{"type": "text", "text": text * 300} for text in texts]
        blocks[-1]["cache_control"] = {"type": "ephemeral"}
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={number}"}]
        body = {"system": system, "messages": [user([block]) for block in blocks]}
        return worker_of(call(f"{four_workers.url}/v1/messages", body))

    assert turn(1, "a") == turn(2, "ab") == turn(3, "abc") != turn(4, "x")


def test_a_record_profiles_to_the_reuse_that_the_worker_reported_and_holds_no_text(host, tmp_path, caplog, capsys):
    worker, path, replies = host.timed_worker(), tmp_path / "served.jsonl", []
    caplog.set_level(logging.DEBUG)
    for restart in range(2):
        router = host.router(direct=[worker], record=path)
        for name in "ab":
            prompt = f"secret {restart} " * 100 + name
            for _ in range(5):
                replies.append(complete(router.url, prompt, 20, session=f"secret-{name}", return_token_ids=False))
                prompt += replies[-1].json["choices"][0]["text"] + f" secret {name}" * 40
        assert_idle(router)
        router.stop()
        with path.open("a") as file:
            file.write('{"format":"turn","arrival_un')

    found = profile_of(load_trace(path), 2048)
    reported = sum(reply.cached_tokens for reply in replies) / found.input_tokens
    assert found.input_tokens == sum(reply.json["usage"]["prompt_tokens"] for reply in replies)
    assert (found.requests, found.sessions, found.output_tokens, found.recorded_reuse) == (20, 4, 400, reported)
    assert found.ideal_reuse_with_generated == pytest.approx(reported, abs=0.02)
    turn_log = capsys.readouterr().err
    assert "secret" not in path.read_text() + caplog.text + turn_log
    logged = list(map(json.loads, turn_log.splitlines()))
    assert [each["usage"]["cached_tokens"] for each in logged] == [reply.cached_tokens for reply in replies]


@pytest.mark.parametrize("turns_after", [0, 2])
def test_a_record_that_is_emptied_by_a_rotation_can_be_read_and_added_to(host, tmp_path, turns_after):
    worker, path = host.timed_worker(), tmp_path / "served.jsonl"
    router = host.router(direct=[worker], record=path)
    complete(router.url, [7] * 500, session="s")
    assert_idle(router)
    path.write_bytes(b"")
    for turn in range(turns_after):
        complete(router.url, [7] * (600 + 100 * turn), session="s")
    router.stop()
    restarted = host.router(direct=[worker], record=path)
    complete(restarted.url, [7] * 900, session="s")
    assert_idle(restarted)
    requests = load_trace(path).requests
    assert [each.input_length for each in requests] == [*range(600, 600 + 100 * turns_after, 100), 900]
    assert not turns_after or requests[1].shared_tokens > 500


@pytest.mark.parametrize("content", ["mine", '{"format":"warmturn-served","format_version":2}\n'])
def test_a_record_is_never_appended_to_another_file(host, tmp_path, content):
    (tmp_path / "notes").write_text(content)
    with pytest.raises(UsageError, match="not an earlier --record"):
        host.router(direct=[host.timed_worker()], record=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == content


def test_a_later_turn_that_is_sent_again_keeps_its_worker(four_workers):
    first, second = [SYSTEM, user("a")], [SYSTEM, user("a"), user("b" * 500)]
    replies = [call(f"{four_workers.url}/v1/chat/completions", {"messages": each}) for each in (first, second, second)]
    assert set(map(worker_of, replies)) == {"direct-0"}
