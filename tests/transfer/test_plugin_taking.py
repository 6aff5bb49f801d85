"""The vLLM plug-in takes a session by its name, into either tier."""

import pytest
from support.plugin import BLOCK, new_request, offered_tokens, step_until
from support.plugin_models import FULL, MODELS, PROMPT, SESSION, load, tables_for

from warmturn.transfer.errors import TransferError


def begin_take(reader, source, name="s"):
    request = new_request("carrier", "", take={"session_id": name, "turn": 1}, **source.pull)
    reader.scheduler.note_arrival(request)
    return request


def take(reader, source, name="s"):
    request = begin_take(reader, source, name)
    assert offered_tokens(reader, request, source) == 0
    outcome = reader.scheduler.note_end(request, [], has_answered=True)
    assert_at_rest(reader, source)
    return outcome


def assert_at_rest(*engines):
    step_until(
        lambda: not any(each.scheduler.taker.has_work or each.figure("pinned_blocks") for each in engines), *engines
    )
    for each in engines:
        cache = each.scheduler.host.tier.cache
        assert not any(block.ref_cnt for block in each.pool.blocks)
        assert cache.available_pages == cache.pool.page_count


@pytest.mark.parametrize("has_start", [False, True])
@pytest.mark.parametrize(("is_from_host", "is_to_host"), [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("model", MODELS)
def test_what_is_taken_can_be_taken_on_and_has_every_groups_bytes(stand_in, model, is_from_host, is_to_host, has_start):
    groups, kept = MODELS[model]
    source, reader, third, last = (
        stand_in(groups=groups, blocks=64, host_blocks=40 * has_host) for has_host in (is_from_host, is_to_host, 0, 0)
    )
    there, here = tables_for(groups, kept, 1), tables_for(groups, kept, 30)
    source.compute(new_request("first", PROMPT, **SESSION), *there)
    expected = [0] * 64
    for theirs, ours in zip(there, here, strict=True):
        for their_id, our_id in zip(theirs, ours, strict=True):
            expected[our_id] = source.kv[their_id]
    assert_at_rest(source)
    if is_from_host:
        source.pool.cached, source.kv[:] = {}, 0
    if has_start:
        everything = [range(len(PROMPT) * BLOCK // group.tokens) for group in groups]
        tables = [table[: len(table) * 3 // 4] for table in tables_for(groups, everything, 30)]
        reader.compute(new_request("start", PROMPT[:6]), *tables)
        assert_at_rest(reader)
    on_device = dict(reader.pool.cached)

    assert take(reader, source) == take(reader, source) == {"taken_tokens": 8 * BLOCK}
    assert (reader.pool.cached == on_device) == is_to_host
    assert take(third, reader) == {"taken_tokens": 8 * BLOCK}
    assert load(last, new_request("next", PROMPT + "ij", **third.pull), here, third) == 8 * BLOCK
    assert last.kv.tolist() == expected


def test_a_session_that_is_unknown_or_too_large_is_not_taken(stand_in):
    source = stand_in()
    source.compute(new_request("first", PROMPT, **SESSION), range(1, 9))
    for reader in (stand_in(blocks=8), stand_in(host_blocks=7)):
        assert take(reader, source, "unknown") == {"taken_tokens": 0}
        assert take(reader, source) == {"taken_tokens": 0, "has_room": False}


@pytest.mark.parametrize("host_blocks", [0, 16])
def test_a_read_that_fails_leaves_nothing_cached(stand_in, monkeypatch, host_blocks):
    def fail(*arguments):
        raise TransferError("the link broke")

    source, reader = stand_in(), stand_in(host_blocks=host_blocks)
    source.compute(new_request("first", PROMPT, **SESSION), range(1, 9))
    monkeypatch.setattr("warmturn.transfer.reader.Reader.read", fail)
    assert take(reader, source) == {"taken_tokens": 0, "error": "the link broke"}
    assert (reader.pool.cached, reader.scheduler.host.tier.cache.evictable_pages) == ({}, 0)


def test_a_take_whose_request_is_given_up_still_ends_and_can_be_dropped(stand_in):
    source, reader = stand_in(groups=[FULL]), stand_in(groups=[FULL])
    first = new_request("first", PROMPT, **SESSION)
    # As xxhash's are, which a worker that has had no request cannot know.
    first.block_hashes = [each[:16] for each in first.block_hashes]
    source.compute(first, range(1, 9))
    assert reader.scheduler.note_end(begin_take(reader, source), [], has_answered=False) is None
    assert_at_rest(reader, source)
    assert {block_hash for block_hash, _ in reader.pool.cached} == set(first.block_hashes)
    reader.scheduler.note_end(new_request("other", "", retire=[SESSION["session"]]), [], has_answered=True)
    assert reader.pool.cached == {}
