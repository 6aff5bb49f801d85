"""The two files that `plan` writes: a budget's `ranking`, and the `purchase` for a load. Private."""
