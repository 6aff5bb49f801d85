"""Choosing one worker among those that could do a leg."""
