"""Worked cases of the layouts that engines use. Numbers 1 to 34 are after the tests of vllm-ascend's connector.

Ranks are numbered by stage, then prefill context rank, then tensor rank. Numbers 35 to 40 are in test_protocol.py.
"""

from dataclasses import replace

import msgspec
import pytest
from support.caches import Parallel, Tensor, copies_of, plan_for, recurrent_layer

from warmturn.connector import Blocks, BlockTable, Heads, Layout, Shard, Strides, TransferError
from warmturn.transfer.plan.planner import plan_copies, planned_bytes

MLA = [Tensor("latent", cell_bytes=8), Tensor("rope", cell_bytes=2)]
INDEXER = Tensor("indexer", is_replicated=True)


def layers(count, heads):
    return [Tensor(layer=layer, heads=heads) for layer in range(count)]


def plans(tensors, producer, reader, tokens=range(16), there=range(9), here=range(9), replica=0):
    """One for each rank of the reader."""
    there, here = (
        {"attention": each if isinstance(each, BlockTable) else BlockTable(each)}
        | {"state": BlockTable([0], position=tokens.stop)}
        for each in (there, here)
    )
    sources = producer.ranks(tensors)
    return [plan_for(target, sources, there, here, tokens, replica) for target in reader.ranks(tensors)]


def sources_of(*arguments, **options):
    return [sorted(plan) for plan in plans(*arguments, **options)]


def kernel_pairs(plan, region=0, kernel_bytes=64):
    """By source rank."""
    return {
        rank: pairs
        for rank, each in plan.items()
        if (
            pairs := [
                (int(start) // kernel_bytes, int(end) // kernel_bytes)
                for copies in each
                if copies.target.region == region
                for start, end in zip(copies.source.bases, copies.target.bases, strict=True)
            ]
        )
    }


def test_1_one_of_each_four_replicas_and_the_load_spreads():
    chosen = [sources_of(layers(1, 4), Parallel(tp=16), Parallel(), replica=each)[0] for each in range(4)]
    assert all([rank // 4 for rank in ranks] == [0, 1, 2, 3] for ranks in chosen)
    assert sorted(rank for ranks in chosen for rank in ranks) == list(range(16))


@pytest.mark.parametrize("replica", [0, 1])
def test_2_a_replica_from_each_stage(replica):
    found = sources_of(layers(2, 4), Parallel(tp=8, stages=(1, 1)), Parallel(tp=4), replica=replica)
    assert found == [[first + replica, first + 8 + replica] for first in (0, 2, 4, 6)]


def test_3_to_5_sharded_heads_over_stages():
    assert sources_of(layers(2, 4), Parallel(tp=4, stages=(1, 1)), Parallel(tp=2)) == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert sources_of(layers(1, 8), Parallel(tp=8), Parallel(tp=2)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert sources_of(layers(7, 8), Parallel(tp=4, stages=(1, 3, 2, 1)), Parallel(tp=2)) == [
        [0, 1, 4, 5, 8, 9, 12, 13],
        [2, 3, 6, 7, 10, 11, 14, 15],
    ]


def test_6_and_7_a_latent_comes_from_one_rank_of_each_stage():
    two_layers = MLA + [replace(each, layer=1) for each in MLA]
    (found,) = sources_of(two_layers, Parallel(tp=8, stages=(1, 1)), Parallel(), replica=5)
    assert [rank // 8 for rank in found] == [0, 1]
    assert [len(ranks) for ranks in sources_of(MLA, Parallel(tp=4), Parallel(tp=4))] == [1] * 4


def test_8_a_draft_layer_repeats_a_number_and_has_its_own_heads():
    tensors = [Tensor(heads=16), Tensor("draft.keys", heads=8)]
    plan = plans(tensors, Parallel(tp=16), Parallel(tp=8))[3]
    assert (list(kernel_pairs(plan, 0)), list(kernel_pairs(plan, 1))) == ([6, 7], [6])


def test_9_layers_that_share_a_table_need_different_ranks():
    plan = plans([MLA[0], Tensor(layer=1, heads=8)], Parallel(tp=8), Parallel(tp=4))[1]
    assert (len(kernel_pairs(plan, 0)), list(kernel_pairs(plan, 1))) == (1, [2, 3])


def test_10_and_11_from_four_context_ranks_to_two():
    reader = Parallel(tp=8, dcp=2)
    plan = plans([Tensor()], Parallel(tp=8, pcp=2, dcp=2), reader, range(160), [1, 2, 3], range(1, 6))[0]
    assert kernel_pairs(plan) == {0: [(1, 1), (2, 3), (3, 5)], 8: [(1, 2), (2, 4)]}
    plan = plans([Tensor()], Parallel(tp=8, dcp=4), reader, range(192), [1, 2, 3], range(1, 7))[0]
    assert kernel_pairs(plan) == {0: [(1, 1), (2, 3), (3, 5)], 2: [(1, 2), (2, 4), (3, 6)]}


def test_12_empty_shards_are_not_read():
    (plan,) = plans([Tensor()], Parallel(tp=8, dcp=8), Parallel(), there=[1], here=[1])
    assert kernel_pairs(plan) == {0: [(1, 1)]}


def test_13_small_blocks_of_four_ranks_fill_the_kernel_blocks_of_two():
    reader = Parallel(tp=2, dcp=2, block_slots=32, kernels=2)
    first, second = plans([Tensor()], Parallel(tp=4, pcp=2, dcp=2), reader, range(64), [10], [100])
    assert kernel_pairs(first) == {0: [(10, 200)], 1: [(10, 201)]}
    assert kernel_pairs(second) == {4: [(10, 200)], 5: [(10, 201)]}


def test_14_and_16_a_cached_prefix_is_skipped():
    (plan,) = plans(
        [Tensor()], Parallel(pcp=2), Parallel(), range(32, 96), [50, 51, 52], BlockTable(range(100, 104), 2)
    )
    assert kernel_pairs(plan) == {0: [(51, 100), (52, 102)], 1: [(51, 101), (52, 103)]}
    (plan,) = plans([Tensor()], Parallel(), Parallel(), range(16, 48), [3, 4, 5], BlockTable([1, 2], 1))
    assert kernel_pairs(plan) == {0: [(4, 1), (5, 2)]}


def test_15_state_comes_from_the_shard_with_the_last_block():
    tensors = [Tensor(heads=4), *recurrent_layer(1)]
    plan = plans(tensors, Parallel(tp=4, pcp=2), Parallel(tp=2), range(64))[0]
    assert {rank: len(pairs) for rank, pairs in kernel_pairs(plan).items()} == {0: 2, 1: 2, 4: 2, 5: 2}
    assert all(list(kernel_pairs(plan, region)) == [4, 5] for region in range(1, 5))


def test_17_a_hit_of_half_a_compressed_block_skips_one_kernel_block():
    both = Parallel(kernels=2)
    (plan,) = plans([Tensor(slot_tokens=4)], both, both, range(32, 128), [3, 4], [1, 2])
    assert kernel_pairs(plan, kernel_bytes=32) == {0: [(7, 3), (8, 4), (9, 5)]}


@pytest.mark.parametrize(
    ("there", "here"), [([50, 51, 52], [70, 71]), ([50, 51], [70, 71, 72]), ([5, -1, 7], [1, 2, 3])]
)
def test_18_a_short_table_is_an_error_and_not_a_cut(there, here):
    with pytest.raises(TransferError, match="does not cover"):
        plans([Tensor()], Parallel(), Parallel(), range(48), there, here)


@pytest.mark.parametrize(
    ("blocks", "pages", "tokens", "exported", "first_entry"),
    [
        pytest.param({}, range(10, 15), 33, [10, 11, 12], 0, id="19"),
        pytest.param({"tokens": 32, "slots": 16}, range(30, 34), 64, [30, 31], 0, id="20"),
        pytest.param({"cp_size": 4}, range(10, 15), 65, [10, 11], 0, id="21"),
        pytest.param({"window_tokens": 33}, range(10, 15), 80, [12, 13, 14], 2, id="22"),
        pytest.param({"window_tokens": 33}, [-1, 10, 11, 12, 13], 32, [10], 1, id="23"),
        pytest.param({}, range(100, 105), 64, [100, 101, 102, 103], 0, id="24-full"),
        pytest.param({"window_tokens": 33}, [-1, *range(200, 205)], 64, [200, 201, 202], 1, id="24-window"),
    ],
)
def test_19_to_24_only_what_holds_the_prompt_is_exported_with_its_position(
    blocks, pages, tokens, exported, first_entry
):
    table = BlockTable.exported(Blocks(**{"tokens": 16} | blocks), pages, tokens)
    assert (table.pages.tolist(), table.first_entry) == (exported, first_entry)


def test_24_a_state_is_the_entry_before_the_speculative_ones_and_says_where_it_stands():
    table = BlockTable.exported(Blocks(tokens=16, slots=3, state_slots=3), range(300, 305), 64, speculative_entries=2)
    assert (table.pages.tolist(), table.position) == ([302], 64)
    (rank,) = Parallel().ranks(recurrent_layer(0))
    assert planned_bytes(plan_for(rank, [rank], {"state": table}, {"state": table}, range(48, 64))) == 432
    with pytest.raises(TransferError, match="at token 64, and not at 63"):
        plan_for(rank, [rank], {"state": table}, {"state": table}, range(63))


def test_25_both_stages_of_a_hybrid_are_needed():
    tensors = [Tensor(heads=8), *recurrent_layer(1), Tensor(layer=2, heads=8), *recurrent_layer(3)]
    plan = plans(tensors, Parallel(tp=4, stages=(2, 2)), Parallel(tp=2))[0]
    assert [list(kernel_pairs(plan, region)) for region in range(10)] == [[0, 1]] * 5 + [[4, 5]] * 5
    with pytest.raises(TransferError, match=r"no tensor named layers\.2\.keys"):
        plans(tensors, Parallel(tp=4, stages=(2,)), Parallel(tp=2))


def test_26_the_indexer_is_found_through_the_full_table():
    both = Parallel(tp=2, dcp=2)
    for plan in plans([INDEXER], both, both, range(16, 48), [10, 11], [19, 20]):
        assert kernel_pairs(plan) == {0: [(21, 39), (22, 40)]}
    with pytest.raises(TransferError, match="does not cover"):
        plans([INDEXER], both, both, range(16, 48), [10, 11], BlockTable([20], 1))


def test_27_and_28_the_indexer_is_read_once_even_by_a_rank_without_kv():
    both = Parallel(tp=2, dcp=2)
    plan = plans([Tensor(), INDEXER], both, both, there=[10], here=[20], replica=1)[1]
    assert (kernel_pairs(plan, 0), kernel_pairs(plan, 1)) == ({}, {1: [(20, 40)]})


def byte_copies(there, here, lengths, source_strides, target_strides, **blocks):
    """Each tensor's block is one cell of its length."""

    def layout(strides):
        shards = (
            Shard(
                name=str(index),
                encoding="bytes",
                cell_bytes=length,
                heads=Heads.of_rank(1),
                blocks=Blocks(tokens=16, slots=1, **blocks),
                strides=Strides(kernel_slots=1, kernel_bytes=stride, head_bytes=0, slot_bytes=0),
                region=index,
            )
            for index, (length, stride) in enumerate(zip(lengths, strides, strict=True))
        )
        return Layout((2**20,) * len(lengths), tuple(shards))

    tokens = range(16 * len(there))
    there, here = ({"attention": BlockTable(pages, position=tokens.stop)} for pages in (there, here))
    plan = plan_copies([layout(source_strides)], there, layout(target_strides), here, tokens)
    return [(start, end, length) for _, _, start, _, end, length in copies_of(plan)]


def test_29_and_30_copies_merge_only_where_both_sides_are_adjacent():
    assert byte_copies([1, 2, 3, 5, 6], [10, 11, 12, 14, 15], [1], [1], [1]) == [(1, 10, 3), (5, 14, 2)]
    assert byte_copies([1, 2, 3], [10, 11, 0], [1], [1], [1]) == [(1, 10, 2), (3, 0, 1)]
    assert byte_copies([7, 8, 9], [2, 3, 4], [1024], [1024], [1024]) == [(7168, 2048, 3072)]


def test_31_to_33_each_side_has_its_own_stride_and_padding_is_not_read():
    assert byte_copies([3, 4], [1, 2], [1024], [4096], [2048]) == [(12288, 2048, 1024), (16384, 4096, 1024)]
    assert byte_copies([7, 8], [4, 5], [2048], [8192], [2048]) == [(57344, 8192, 2048), (65536, 10240, 2048)]
    state = byte_copies([3], [2], [100, 200], [160, 512], [128, 256], state_slots=1)
    assert state == [(480, 256, 100), (1536, 512, 200)]


def test_34_joined_heads_land_token_by_token_with_no_transpose():
    shape = {"block_slots": 4, "is_token_major": True}
    (plan,) = plans([Tensor(heads=2, cell_bytes=3)], Parallel(tp=2, **shape), Parallel(**shape), range(4))
    landed = sorted((end, rank, start // 3) for rank, _, start, _, end, _ in copies_of(plan))
    assert [each[1:] for each in landed] == [(source, token) for token in range(4) for source in range(2)]


def test_replicated_heads_and_the_parts_of_a_convolution_go_to_the_ranks_that_own_them():
    # A row of the producer is Q0 Q1 K0 K1 V0 V1 V2 V3, and each cell is one byte.
    def layout(tp_size, tp_rank):
        heads = {part: Heads.of_rank(count, tp_size, tp_rank) for part, count in {"q": 2, "k": 2, "v": 4}.items()}
        counts = [each.count for each in heads.values()]
        strides = Strides(kernel_slots=1, kernel_bytes=sum(counts), head_bytes=1, slot_bytes=sum(counts))
        common = {"encoding": "bytes", "cell_bytes": 1, "blocks": Blocks(tokens=1, state_slots=1), "strides": strides}
        shards = (
            Shard(name=part, heads=each, offset_bytes=sum(counts[:index]), **common)
            for index, (part, each) in enumerate(heads.items())
        )
        return Layout((sum(counts),), tuple(shards))

    tables = {"attention": BlockTable([0], position=5)}
    rows = [copies_of(plan_copies([layout(1, 0)], tables, layout(4, rank), tables, range(5))) for rank in range(4)]
    assert [[each[2] for each in row] for row in rows] == [[0, 2, 4], [0, 2, 5], [1, 3, 6], [1, 3, 7]]


def test_a_full_hit_plans_nothing():
    assert plans([Tensor(), *recurrent_layer(1)], Parallel(), Parallel(), range(32, 32)) == [{}]


@pytest.mark.parametrize(
    ("there", "here", "cause"),
    [([512], [0], "outside its pool"), ([0], [512], "outside its pool"), ([0, 1], [3, 3], "names a page twice")],
)
def test_tables_that_would_stray_are_refused(there, here, cause):
    with pytest.raises(TransferError, match=cause):
        plans([Tensor(heads=2)], Parallel(), Parallel(tp=4), range(16 * len(there)), there, here)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"encoding": "fp8"}, "encoding bytes there, fp8 here"),
        ({"cell_bytes": 2}, "bytes per cell 4 there, 2 here"),
        ({"heads": Heads.of_rank(4, 2)}, "heads 2 there, 4 here"),
        ({"blocks": Blocks(tokens=64, slots=16)}, "tokens per slot 1 there, 4 here"),
    ],
)
def test_nothing_is_converted(change, cause):
    ((rank,), tables) = Parallel().ranks(layers(1, 2)), {"attention": BlockTable([0])}
    other = Layout(rank.layout.region_bytes, (msgspec.structs.replace(rank.layout.shards[0], **change),))
    with pytest.raises(TransferError, match=cause):
        plan_copies([rank.layout], tables, other, tables, range(16))


@pytest.mark.parametrize("producer", [Parallel(tp=2), Parallel(pcp=2)])
def test_a_missing_rank_is_an_error(producer):
    tables = {"attention": BlockTable([0, 1])}
    with pytest.raises(TransferError, match="no rank of the source has all"):
        plan_for(Parallel().ranks(layers(1, 2))[0], producer.ranks(layers(1, 2))[:1], tables, tables, range(32))
