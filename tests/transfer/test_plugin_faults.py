"""What the vLLM plug-in does when a request or a peer fails it half way."""

import threading
import time

import pytest
from support.http import eventually
from support.plugin import BLOCK, new_request, offered_tokens, step_until

from warmturn.transfer.vllm import borrower

SESSION = {"session": {"session_id": "s", "turn": 1}}


def move(source, reader):
    source.compute(new_request("first", "abc", **SESSION), [1, 2, 3])
    request = new_request("moved", "abc", **SESSION, **source.pull, drop_source=True)
    reader.scheduler.note_arrival(request)
    return request


@pytest.mark.parametrize("is_aborted", [False, True])
def test_the_source_drops_a_session_only_if_the_reader_will_keep_it(stand_in, is_aborted):
    source, reader = stand_in(), stand_in()
    request = move(source, reader)
    reader.scheduler.allocated("moved", [[7, 5, 6]], offered_tokens(reader, request, source))
    if is_aborted:
        reader.scheduler.note_end(request, [[7, 5, 6]], has_answered=False)
    step_until(lambda: reader.loaded and not source.figure("pinned_blocks"), source, reader)
    assert reader.kv[[7, 5, 6]].tolist() == request.content
    assert source.figure("dropped_blocks") == (0 if is_aborted else 3)


def test_a_load_that_fails_is_reported_once_and_drops_nothing(stand_in):
    source, reader = stand_in(), stand_in()
    reader.scheduler.allocated("moved", [[1, 2, 3]], offered_tokens(reader, move(source, reader), source))
    source.rank.sources[0].close()
    step_until(lambda: reader.loaded and not source.figure("pinned_blocks"), source, reader)
    assert (reader.failed, reader.figure("failed_pulls"), source.figure("dropped_blocks")) == ({"moved"}, 1, 0)
    assert reader.rank.ended_loads() == (set(), set())


def test_a_lease_that_finds_no_blocks_is_given_up_and_taken_once_more(stand_in):
    source, reader = stand_in(lease_s=0.5), stand_in(lease_s=0.5)
    request = move(source, reader)
    for expected_tokens in (3 * BLOCK, 3 * BLOCK, 0):
        assert offered_tokens(reader, request, source) == expected_tokens
        step_until(lambda: not source.figure("pinned_blocks"), source)


def test_a_layout_that_cannot_be_sliced_is_refused_before_blocks_are_set_aside(stand_in, caplog):
    source, reader = stand_in(), stand_in(encoding="packed for TP 2")
    assert offered_tokens(reader, move(source, reader), source) == 0
    assert "cannot be matched: encoding" in caplog.text
    step_until(lambda: not source.figure("pinned_blocks"), source)


def test_a_hand_off_that_is_given_up_in_a_long_queue_still_ends_its_hold(stand_in, monkeypatch):
    monkeypatch.setattr(borrower, "MAX_BORROWINGS", 0)
    source, reader, started_s = stand_in(), stand_in(), time.monotonic()
    request = new_request(
        "late", "abc", **source.compute(new_request("early", "abc", do_remote_decode=True), [1, 2, 3])
    )
    reader.scheduler.note_arrival(request)
    reader.scheduler.note_end(request, [], has_answered=False)
    step_until(lambda: not source.figure("pinned_blocks"), source)
    assert time.monotonic() - started_s < 30, "it did not just run out"


def test_a_drop_during_the_copy_to_the_host_clears_both_tiers_when_that_ends(stand_in):
    source, reader = stand_in(host_blocks=8), stand_in()
    gate, carry_out = threading.Event(), source.rank._copier.carry_out
    source.rank._copier.carry_out = lambda *move: gate.wait() and carry_out(*move)
    reader.scheduler.allocated("moved", [[1, 2, 3]], offered_tokens(reader, move(source, reader), source))
    step_until(lambda: source.figure("pinned_blocks") == 3 and reader.loaded, source, reader)
    gate.set()
    step_until(lambda: source.figure("dropped_blocks") == 3, source)
    assert (source.figure("pinned_blocks"), source.scheduler.host.tier.cache.pool.free_count) == (0, 8)


def test_after_a_restore_has_failed_the_tokens_are_computed(stand_in):
    engine, again = stand_in(host_blocks=8), new_request("again", "abc")
    engine.compute(new_request("first", "abc"), [1, 2, 3])
    step_until(lambda: not engine.figure("pinned_blocks"), engine)
    engine.rank._copier.carry_out = lambda *move: 1 / 0
    engine.scheduler.allocated("again", [[4, 5, 6]], offered_tokens(engine, again))
    step_until(lambda: engine.loaded, engine)
    assert (engine.failed, offered_tokens(engine, again)) == ({"again"}, 0)


@pytest.mark.parametrize("cause", ["in use", "writes late", None])
def test_blocks_that_a_step_may_be_writing_are_offered_only_after_it(stand_in, cause):
    source, reader = stand_in(writes_late=cause == "writes late"), stand_in()
    request = move(source, reader)
    source.pool.blocks[2].ref_cnt += cause == "in use"
    eventually(lambda: source.scheduler.lender.has_work)
    orders = source.scheduler.orders()
    assert (orders.barrier is not None) == bool(cause)
    if cause:
        # A draft model runs between the step's report and its end.
        source.rank.start(orders)
        assert source.rank.progress() is None
        assert reader.scheduler.offered_tokens(request, 0) is None
        source.rank.finish(orders)
        source.scheduler.note_step(source.rank.progress(), set())
    assert offered_tokens(reader, request) == 3 * BLOCK
