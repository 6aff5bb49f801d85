"""One worker's mind: scheduler, page pool, prefix cache and holds. No I/O and no tensors. Private."""
