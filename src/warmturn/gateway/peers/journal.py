"""Each conversation's latest turn, at this router or at a peer, for the peers to read on from where they were."""

from collections import OrderedDict
from itertools import takewhile
from typing import NamedTuple

from warmturn.gateway.peers.messages import JournalEntry

MAX_BYTES = 64 * 2**20
_ENTRY_BYTES = 1024
# One page is taken in without a break, and streams wait meanwhile.
_PAGE_BYTES = 2**19


class _Noted(NamedTuple):
    number: int
    answered_s: float
    entry: JournalEntry
    is_own: bool
    # The places of its workers that this router has yet to meet.
    unmet: frozenset[str]


class Page(NamedTuple):
    entries: list[tuple[float, JournalEntry]]
    through: int
    has_more: bool


class Journal:
    def __init__(self) -> None:
        # By model and conversation, the lowest number first.
        self._noted: OrderedDict[tuple[str, str], _Noted] = OrderedDict()
        self._number = 0
        self._bytes = 0

    def note(self, entry: JournalEntry, answered_s: float, is_own: bool, unmet: frozenset[str] = frozenset()) -> bool:
        """False for one that is no news."""
        key = entry.model, entry.standing.conversation
        if known := self._noted.get(key):
            if not is_own and (known.answered_s >= answered_s or known.entry == entry):
                return False
            self._bytes -= _size_of(self._noted.pop(key).entry)
        self._number += 1
        self._noted[key] = _Noted(self._number, answered_s, entry, is_own, unmet)
        self._bytes += _size_of(entry)
        while self._bytes > MAX_BYTES:
            self._bytes -= _size_of(self._noted.popitem(last=False)[1].entry)
        return True

    def note_met(self, place: str) -> list[tuple[float, JournalEntry]]:
        """Returns the entries that came before their worker did, each with the time of its answer."""
        waiting = {key: noted for key, noted in self._noted.items() if place in noted.unmet}
        for key, noted in waiting.items():
            self._noted[key] = noted._replace(unmet=noted.unmet - {place})
        return [(noted.answered_s, noted.entry) for noted in waiting.values()]

    def own_entry(self, model: str, conversation: str) -> JournalEntry | None:
        noted = self._noted.get((model, conversation))
        return noted.entry if noted and noted.is_own else None

    def page(self, after: int, with_others: bool, now_s: float) -> Page:
        """A router that is catching up gets the others' entries too, since their routers may be gone."""
        unread = list(takewhile(lambda noted: noted.number > after, reversed(self._noted.values())))
        entries = []
        page_bytes = 0
        while unread and page_bytes < _PAGE_BYTES:
            noted = unread.pop()
            after = noted.number
            if noted.is_own or with_others:
                entries.append((now_s - noted.answered_s, noted.entry))
                page_bytes += _size_of(noted.entry)
        return Page(entries, after, has_more=bool(unread))


def _size_of(entry: JournalEntry) -> int:
    return _ENTRY_BYTES + len(entry.keys)
