"""Loaded into vLLM's workers, to show that a test notices a page which has not arrived."""

from vllm.distributed.kv_transfer import get_kv_transfer_group

from warmturn.wire.kv import Tier


class PageZeroing:
    def zero_next_load(self, kind):
        """One page of the first group of that kind, `full` or `checkpointed`. Returns whether there is one."""
        connector = get_kv_transfer_group()
        side, groups = connector._rank, getattr(connector._groups, kind)
        if not groups:
            return False
        group, memory = next(iter(groups.values())).group, side._readers[Tier.DEVICE]._rank.memory

        def zero(page):
            del side._load, side._move
            for shard in memory.layout.shards:
                if shard.blocks.group == group:
                    size = shard.blocks.slot_count * shard.heads.count * shard.cell_bytes
                    stride = shard.blocks.slot_count // shard.strides.kernel_slots * shard.strides.kernel_bytes
                    start = shard.offset_bytes + int(page) * stride
                    memory.regions[shard.region][start : start + size] = 0
                    assert not memory.regions[shard.region][start], "which also waits for a GPU"

        def load(load, tier, earlier_work, carry_out=side._load):
            byte_count = carry_out(load, tier, earlier_work)
            zero(load.tables[group].pages[-1])
            return byte_count

        def move(moves, earlier_work, carry_out=side._move):
            byte_count = carry_out(moves, earlier_work)
            zero(moves[group].device_pages[-1])
            return byte_count

        side._load, side._move = load, move
        return True
