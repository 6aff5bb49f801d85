"""The simulated disk tier behaves as vLLM's does beside our plug-in."""

import pytest
from support.cores import BLOCK, chain, new_scheduler, served

from warmturn.wire.kv import SessionTurn

HISTORY = "abcdef"


def engine_after(*others, host_pages=8, disk_pages=64):
    scheduler = new_scheduler(8, host_page_count=host_pages, disk_page_count=disk_pages)
    served(scheduler, HISTORY, session=SessionTurn("s", 1))
    for blocks in others:
        served(scheduler, blocks)
    return scheduler


def blocks_back(request):
    return request.stats.restored_tokens // BLOCK, request.stats.disk_tokens // BLOCK


@pytest.mark.parametrize(
    ("host_pages", "disk_pages", "restored_and_from_disk"),
    [(7, 64, (6, 6)), (10, 64, (6, 6)), (64, 64, (6, 0)), (64, 10, (6, 0)), (7, 10, (3, 3)), (7, 0, (0, 0))],
)
def test_the_longest_hit_is_loaded_whole_and_the_host_wins_a_tie(host_pages, disk_pages, restored_and_from_disk):
    scheduler = engine_after("tuvwxyz", host_pages=host_pages, disk_pages=disk_pages)
    assert blocks_back(served(scheduler, HISTORY)) == restored_and_from_disk


@pytest.mark.parametrize(("offered_blocks", "from_disk"), [(5, 6), (6, 0)])
def test_it_is_read_only_if_it_has_more_than_the_peer(offered_blocks, from_disk):
    request = served(engine_after("tuvwxyz", host_pages=0), HISTORY, wants_pull=True, offered_blocks=offered_blocks)
    assert blocks_back(request) == (from_disk, from_disk)


def test_it_lends_nothing_and_outlasts_a_drop_but_not_a_flush():
    scheduler = engine_after()
    assert scheduler.tiers.drop(SessionTurn("s", 2)) == 6
    assert scheduler.tiers.lendable_blocks(chain(HISTORY)) == 0
    assert blocks_back(served(scheduler, HISTORY)) == (6, 6)
    assert scheduler.clear_cache()
    assert blocks_back(served(scheduler, HISTORY)) == (0, 0)
