"""What workers report, against what the router believed."""

from hypothesis import given
from hypothesis import strategies as st
from support.cores import new_router, reserved, serve

from warmturn.routing.kv_events import KvEventIndex


def seeded_in_order(*names):
    router = new_router("PD")
    for name in names:
        serve(router, name * 8, name)
    return router


def test_two_misses_show_that_everything_older_is_gone():
    router = seeded_in_order(*"abcde")
    for name in "cd":
        assert serve(router, name * 9, name, cached_tokens=0).reason == "small-append"
    assert [serve(router, name * 9, name).reason for name in "abe"] == ["reseed", "reseed", "small-append"]


def test_misses_with_an_older_hit_between_them_show_nothing():
    router = seeded_in_order(*"abcd")
    for name, cached_tokens in (("c", 0), ("b", 800), ("d", 0)):
        serve(router, name * 9, name, cached_tokens=cached_tokens)
    assert serve(router, "a" * 9, "a").reason == "small-append"


def test_events_count_for_more_than_the_routers_estimate_until_they_are_lost():
    router = new_router("PD", capacity_tokens=1000)
    for name in "abc":
        serve(router, name * 8, name)
    router.note_losses("D1", {"a": 0, "b": None, "c": 500})
    assert [serve(router, name * 9, name).reason for name in "cab"] == ["reseed", "small-append", "reseed"]


def test_a_recalled_session_goes_to_the_worker_that_has_the_most_of_it():
    router = new_router("PPDDD")
    for worker, tokens in (("P1", 800), ("D3", 800), ("D4", 300)):
        router.recall(worker, {"s": tokens}, 0)
    small, large = serve(router, "a" * 9, "s"), serve(router, "a" * 20, "s")
    assert (small.reason, small.worker, large.prefill_worker) == ("small-append", "D3", "P1")


def test_a_session_without_a_name_is_recalled_by_its_first_prompt():
    earlier, router = new_router("XXX"), new_router("XXX")
    names = [serve(earlier, "system" + text, None).conversation.session_id for text in ("a", "b")]
    router.recall("X2", {names[0]: 700}, 0)
    router.recall("X1", {names[1]: 700}, 0)
    assert [serve(router, "system" + text, None).worker for text in ("a more", "b more")] == ["X2", "X1"]
    assert serve(router, "systemc", None).conversation.session_id not in names


def test_a_block_is_lost_only_when_every_tier_has_lost_it_and_old_history_is_no_loss():
    index = KvEventIndex()
    index.store("s", None, [1, 2], 128, "GPU")
    index.store("s", None, [3, 4], 128, "GPU")
    index.copy([3, 4], "CPU")
    assert index.remove([1, 2, 3, 4], "GPU") == {}
    assert [index.remove([block], "CPU") for block in (4, 3)] == [{"s": 128}, {"s": 256}]
    assert index == KvEventIndex()


def test_a_prompt_that_branches_off_inside_a_stretch_is_counted_from_there():
    index = KvEventIndex()
    index.store("long", None, range(1, 101), 16, "GPU")
    index.store("sibling", 21, [201, 202], 16, "GPU")
    assert index.resident_tokens() == {"long": 1600, "sibling": 23 * 16}
    index.store("long", 19, [301], 16, "GPU")
    assert index.resident_tokens()["long"] == 20 * 16, "it was compacted"


def test_a_conversation_that_goes_on_from_a_request_with_no_session_has_that_requests_blocks_too():
    index = KvEventIndex()
    assert index.store(None, None, range(1, 281), 1, "GPU") == {}
    index.store("s", 274, range(301, 313), 1, "GPU")
    assert index.resident_tokens() == {"s": 286}
    assert index.remove(range(301, 313), "GPU") == {"s": 12}
    index.remove(range(1, 281), "GPU")
    assert index == KvEventIndex()


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(-30, 30)), max_size=30))
def test_the_index_never_claims_more_than_is_there_or_less_than_was_just_stored(changes):
    index, blocks = KvEventIndex(), dict.fromkeys("ab", 0)
    for name, change in changes:
        had, blocks[name] = blocks[name], max(0, blocks[name] + change)
        hashes = [(name, index) for index in range(*sorted((had, blocks[name])))]
        if change > 0:
            index.store(name, (name, had - 1) if had else None, hashes, 16, "GPU")
        else:
            index.remove(hashes[::-1], "GPU")
        shortfall = 16 * blocks[name] - index.resident_tokens().get(name, 0)
        assert 0 <= shortfall <= 16 * blocks[name]
        assert change <= 0 or index.resident_tokens()[name] >= 16 * change


def test_a_host_tier_lengthens_the_routers_memory_and_a_device_is_preferred():
    router = new_router("XX", "pd-colo", capacity_tokens=1500, host_tokens=10_000)
    for worker, blocks in (("X0", "a" * 10), ("X0", "b" * 10), ("X0", "c" * 10), ("X1", "a" * 10)):
        serve(router, blocks, worker + blocks, target=worker)
    serve(router, "x", "newcomer")
    asked = reserved(router, "b" * 10, "other")
    assert asked.reservation.lookup.on_host == {"X0": 1000}
    router.finish(asked, 0)
    assert serve(router, "a" * 11, "newcomer").worker == "X1"


def test_a_session_that_came_back_from_the_host_is_not_lost_when_the_device_evicts_it_again():
    index, blocks = KvEventIndex(), list(range(100))
    index.store("s", None, blocks, 16, "GPU")
    index.copy(blocks, "CPU")
    index.remove(blocks[13:], "GPU")
    index.store("s", 12, blocks[13:], 16, "GPU")
    assert index.remove(blocks, "GPU") == {}
    assert index.remove(blocks[50:], "CPU") == {"s": 100 * 16 - 48 * 16}
