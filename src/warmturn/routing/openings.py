"""The opening that everyone has, such as a system prompt.

It is worth having on every worker, so it must draw no conversation to the first that computed it.
"""

from collections import deque

from warmturn.common.chains import KeyChain, shared_length

_RECENT_PROMPTS = 32
# What so many of those share is an opening even in a minority, as when several kinds of client share a fleet.
_ENOUGH_PROMPTS = 9


class Overlaps(dict[str, int]):
    """How many leading keys one prompt shares with the first prompt of each recent conversation."""

    def opening_keys(self, ignoring: str | None = None) -> int:
        """Returns how many of the prompt's leading keys most of those conversations began with."""
        key_counts = sorted((count for name, count in self.items() if name != ignoring), reverse=True)
        majority = len(key_counts) // 2 + 1
        return key_counts[min(majority, _ENOUGH_PROMPTS) - 1] if key_counts else 0


class FirstPrompts:
    def __init__(self) -> None:
        self._recent: deque[tuple[str, KeyChain]] = deque(maxlen=_RECENT_PROMPTS)

    def add(self, conversation: str, keys: KeyChain) -> None:
        self._recent.append((conversation, keys))

    def overlaps(self, keys: KeyChain) -> Overlaps:
        overlaps = Overlaps()
        key_count = 0
        for conversation, other in self._recent:
            # Most share just what the one before did, and checking that is quicker than searching.
            if not _diverge_at(keys, other, key_count):
                key_count = shared_length(keys, other)
            # An opening is never a whole prompt. One that is repeated or extended is a sibling's.
            if key_count < len(other):
                overlaps[conversation] = key_count
        return overlaps


def _diverge_at(left: KeyChain, right: KeyChain, key_count: int) -> bool:
    if key_count >= min(len(left), len(right)) or left.item(key_count) == right.item(key_count):
        return False
    return key_count == 0 or bool(left.item(key_count - 1) == right.item(key_count - 1))
