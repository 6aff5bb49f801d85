"""Helpers that several packages share. Private."""
