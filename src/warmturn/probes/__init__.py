"""Small experiments on one or two servers: what a transfer, a prefill and memory pressure each cost."""
