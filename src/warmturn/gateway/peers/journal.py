"""Each conversation's latest turn, at this router or at a peer, for the peers to read on from where they were."""

from collections import OrderedDict
from itertools import takewhile
from typing import NamedTuple

from warmturn.gateway.peers.messages import JournalEntry

MAX_BYTES = 64 * 2**20
_ENTRY_BYTES = 1024
# One page is taken in without a break, and streams wait meanwhile.
_PAGE_BYTES = 2**19


class _JournalRecord(NamedTuple):
    number: int
    answered_s: float
    entry: JournalEntry
    is_own: bool
    # The ids of its workers that this router has yet to meet.
    unmet: frozenset[str]


class JournalPage(NamedTuple):
    entries: list[tuple[float, JournalEntry]]
    through: int
    has_more: bool


class Journal:
    def __init__(self) -> None:
        # By model and conversation, the lowest number first.
        self._records: OrderedDict[tuple[str, str], _JournalRecord] = OrderedDict()
        self._number = 0
        self._bytes = 0

    def note(self, entry: JournalEntry, answered_s: float, is_own: bool, unmet: frozenset[str] = frozenset()) -> bool:
        """Returns False for a peer's entry that is no newer than the one that we have."""
        key = entry.model, entry.standing.conversation
        if known := self._records.get(key):
            if not is_own and (known.answered_s >= answered_s or known.entry == entry):
                return False
            self._bytes -= _size_of(self._records.pop(key).entry)
        self._number += 1
        self._records[key] = _JournalRecord(self._number, answered_s, entry, is_own, unmet)
        self._bytes += _size_of(entry)
        while self._bytes > MAX_BYTES:
            self._bytes -= _size_of(self._records.popitem(last=False)[1].entry)
        return True

    def note_met(self, worker_id: str) -> list[tuple[float, JournalEntry]]:
        """Returns the entries that came before their worker did, each with the time of its answer."""
        waiting = {key: record for key, record in self._records.items() if worker_id in record.unmet}
        for key, record in waiting.items():
            self._records[key] = record._replace(unmet=record.unmet - {worker_id})
        return [(record.answered_s, record.entry) for record in waiting.values()]

    def own_entry(self, model: str, conversation: str) -> JournalEntry | None:
        record = self._records.get((model, conversation))
        return record.entry if record and record.is_own else None

    def page(self, after: int, with_others: bool, now_s: float) -> JournalPage:
        """A router that is catching up gets the others' entries too, since their routers may be gone."""
        # The newest first, so that `pop` gives the oldest.
        unread = list(takewhile(lambda record: record.number > after, reversed(self._records.values())))
        entries = []
        page_bytes = 0
        while unread and page_bytes < _PAGE_BYTES:
            record = unread.pop()
            after = record.number
            if record.is_own or with_others:
                entries.append((now_s - record.answered_s, record.entry))
                page_bytes += _size_of(record.entry)
        return JournalPage(entries, after, has_more=bool(unread))


def _size_of(entry: JournalEntry) -> int:
    return _ENTRY_BYTES + len(entry.keys)
