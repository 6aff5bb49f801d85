"""Which blocks the vLLM plug-in moves for a model with several KV cache groups."""

import pytest
from support.plugin import BLOCK, new_request, offered_tokens, step_until
from support.plugin_models import FULL, MODELS, PROMPT, SESSION, STATE, load, tables_for

from warmturn.common.errors import UsageError
from warmturn.transfer.vllm.groups import group_of


@pytest.mark.parametrize(("host", "named"), [("127.0.0.1", "127.0.0.1"), ("0.0.0.0", "127.0.0.2")])
def test_a_ticket_names_an_address_that_a_peer_can_use(stand_in, host, named):
    groups, kept = next(iter(MODELS.values()))
    source = stand_in(groups=groups, blocks=64, host=host, secret="a secret of the test's own")
    ticket = source.compute(new_request("first", PROMPT, do_remote_decode=True), *tables_for(groups, kept, 1))
    assert (ticket["remote_host"], ticket["remote_port"]) == (named, source.pull["remote_port"])


@pytest.mark.parametrize("cached_blocks", [0, 6])
@pytest.mark.parametrize("way", ["hand-off", "move", "restore", "peer's host tier"])
@pytest.mark.parametrize("model", MODELS)
def test_each_group_gets_what_it_lacks_and_nothing_else_is_written(stand_in, model, way, cached_blocks):
    groups, kept = MODELS[model]
    is_on_host = way in ("restore", "peer's host tier")
    source = stand_in(groups=groups, blocks=64, host_blocks=32 * is_on_host)
    reader = source if way == "restore" else stand_in(groups=groups, blocks=64)
    there, here = tables_for(groups, kept, 1), tables_for(groups, kept, 30)
    ticket = source.compute(new_request("first", PROMPT, do_remote_decode=way == "hand-off"), *there)
    expected = [0] * 64
    for group, theirs, ours in zip(groups, there, here, strict=True):
        first = cached_blocks * BLOCK // group.tokens
        for their_id, our_id in zip(theirs[first:], ours[first:], strict=True):
            expected[our_id] = source.kv[their_id]
    if is_on_host:
        step_until(lambda: not source.figure("pinned_blocks"), source)
        source.pool.cached, source.kv[:] = {}, 0

    request = new_request("next", PROMPT + "ij", **ticket or ({} if way == "restore" else source.pull))
    assert load(reader, request, here, source, cached_tokens=cached_blocks * BLOCK) == (8 - cached_blocks) * BLOCK
    assert reader.kv.tolist() == expected
    step_until(lambda: not source.figure("pinned_blocks"), source)
    assert not any(block.ref_cnt for block in source.pool.blocks)
    assert source.scheduler.host.tier.cache.pinned_pages == 0


@pytest.mark.parametrize("is_on_host", [False, True])
@pytest.mark.parametrize(("prompt", "blocks"), [("abcdefgh", 8), ("abcdefgX", 3), ("abX", 0)])
def test_a_hit_ends_at_the_last_checkpoint_that_the_prompt_shares(stand_in, prompt, blocks, is_on_host):
    source, reader = stand_in(groups=[FULL, STATE], host_blocks=16 * is_on_host), stand_in(groups=[FULL, STATE])
    source.compute(new_request("first", "abc"), [1, 2, 3], [0, 0, 9])
    source.compute(new_request("second", PROMPT), range(1, 9), [0] * 7 + [10])
    if is_on_host:
        step_until(lambda: not source.figure("pinned_blocks"), source)
        source.pool.cached = {}
    request = new_request("next", prompt, **source.pull)
    reader.scheduler.note_arrival(request)
    assert offered_tokens(reader, request, source) == blocks * BLOCK


def test_a_window_with_a_hole_is_no_checkpoint(stand_in):
    groups, _ = MODELS["a window"]
    source, reader = stand_in(groups=groups), stand_in(groups=groups)
    source.compute(new_request("first", PROMPT), range(1, 9), [0, 0, 9, 10, 11, 0, 12, 13])
    request = new_request("next", PROMPT, **source.pull)
    reader.scheduler.note_arrival(request)
    assert offered_tokens(reader, request, source) == 5 * BLOCK


def test_a_move_drops_every_group_of_what_the_session_alone_has(stand_in):
    source, reader = stand_in(groups=[FULL, STATE]), stand_in(groups=[FULL, STATE])
    source.compute(new_request("other", "abX"), [1, 2, 3], [0, 4, 5])
    source.compute(new_request("first", "abcd", **SESSION), [1, 2, 6, 7], [0, 0, 8, 9])
    load(
        reader,
        new_request("moved", "abcd", **SESSION, **source.pull, drop_source=True),
        [[1, 2, 3, 4], [0, 0, 0, 5]],
        source,
    )
    step_until(lambda: source.figure("dropped_blocks"), source)
    assert sorted(block.block_id for block in source.pool.cached.values()) == [1, 2, 3, 4, 5]


def test_a_model_of_windows_alone_moves_and_has_no_host_tier(stand_in):
    groups = [group_of(0, BLOCK, window_tokens=2 * BLOCK)]
    source, reader = stand_in(groups=groups), stand_in(groups=groups)
    source.compute(new_request("first", "abcd"), [0, 0, 1, 2])
    assert load(reader, new_request("next", "abcd", **source.pull), [[0, 0, 5, 6]], source) == 4 * BLOCK
    assert reader.kv[[5, 6]].tolist() == [ord("c"), ord("d")]
    with pytest.raises(UsageError, match="no host tier for a model without a layer of full attention"):
        stand_in(groups=groups, host_blocks=4)
