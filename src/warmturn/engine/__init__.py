"""One worker's decisions. There is no I/O here, no clock and no tensor. Private.

Start at `scheduler`, which says what runs in each step. `block_manager` gives requests their pages, `prefix_cache`
is the radix tree in which they share them, and `tiers` joins that to the caches in host memory and on disk.
"""
