"""One worker's mind: scheduler, page pool, prefix cache and leases. No I/O and no tensors. Private."""
