"""Replaying sessions in virtual time: `simulate` and `sweep`. Private."""
