"""Replaying sessions on real workers: `benchmark-live` and `replay`. Private."""
