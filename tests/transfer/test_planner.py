import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmturn.transfer.planner import BlockTable, TransferError, lies_within, plan_copies
from warmturn.wire.transfer import PageLayout

LAYOUT = PageLayout(kv_heads=1, layers=1, block_tokens=2, head_dim=4, element_bytes=2)
PAGE = LAYOUT.page_bytes


def table(*pages, layout=LAYOUT):
    return BlockTable(layout, 16, np.array(pages, np.int32))


def test_copies_merge_only_where_both_sides_are_adjacent():
    plan = plan_copies(table(1, 2, 3, 5, 6, 7), table(10, 11, 12, 14, 15, 0))
    copies = np.stack([plan.source_offsets, plan.target_offsets, plan.lengths], axis=1) // PAGE
    assert copies.tolist() == [[1, 10, 3], [5, 14, 2], [7, 0, 1]]


@given(st.permutations(range(16)), st.permutations(range(16)), st.integers(0, 16), st.integers(1, 3 * PAGE))
def test_a_plan_writes_each_needed_byte_and_no_other(source_pages, target_pages, count, max_bytes):
    source, target = np.arange(16 * PAGE), np.full(16 * PAGE, -1)
    plan = plan_copies(table(*source_pages[:count]), table(*target_pages[:count])).split(max_bytes)
    for start, end, length in zip(plan.source_offsets, plan.target_offsets, plan.lengths, strict=True):
        target[end : end + length] = source[start : start + length]

    expected = np.full((16, PAGE), -1)
    expected[target_pages[:count]] = source.reshape(16, PAGE)[source_pages[:count]]
    assert target.tolist() == expected.ravel().tolist()
    assert plan.total_bytes == count * PAGE
    assert plan.lengths.max(initial=0) <= max_bytes
    assert lies_within(table(*source_pages[:count]), plan.source_offsets, plan.lengths)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (table(1, 2), "cannot fill"),
        (table(16), "outside its pool"),
        (table(-1), "outside its pool"),
        (table(1, layout=msgspec.structs.replace(LAYOUT, kv_heads=2)), "layouts differ"),
    ],
)
def test_what_cannot_be_planned_is_refused(source, cause):
    with pytest.raises(TransferError, match=cause):
        plan_copies(source, table(0))


@pytest.mark.parametrize(
    "ranges",
    [
        [(0, 1)],
        [(PAGE, 3 * PAGE)],
        [(2 * PAGE - 1, 2)],
        [(-1, 1)],
        [(PAGE, 0)],
        [(PAGE, 2**63 - 1)],
        [(PAGE, PAGE)] * 4,
    ],
)
def test_ranges_outside_the_offered_pages_are_caught(ranges):
    assert not lies_within(table(1, 3, 4), *np.array(ranges, np.int64).T)
