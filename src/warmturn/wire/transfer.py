"""The KV transfer protocol: numbered, length-prefixed MessagePack. A connection greets, and then does one job.

    caller                       listener
                            <-   Challenge
    Hello                   ->
                            <-   Welcome

    to the lender, which owns the cache:
    Ask                     ->   Offer       the lease lasts as long as this connection
    Renew, ..., Release     ->   Receipt     for each
    Check                   ->   Receipt     if that lease has held until now
    Find                    ->   Found       a session's keys, for a reader that has no prompt
    Watch                   ->   Ranks       and the connection stays open, to see the source go
    Join                    ->   Offer       a rank of the source keeps the pages pinned while it sends them

    to a rank, which owns bytes:
    Read, ...               ->   Receipt, the raw bytes, Receipt

Any answer may be a Refusal, which ends the connection.
"""

from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from warmturn.wire.kv import Name, Port, SessionTurn
from warmturn.wire.layouts import Layout

PROTOCOL_VERSION = 1

Address: TypeAlias = tuple[str, int]
_Index = Annotated[int, Meta(ge=0, lt=2**31)]


class Challenge(Struct, frozen=True, tag=True):
    version: int
    nonce: bytes


class Hello(Struct, frozen=True, tag=True):
    version: int
    fingerprint: str
    nonce: bytes
    proof: bytes


class Welcome(Struct, frozen=True, tag=True):
    proof: bytes


class Refusal(Struct, frozen=True, tag=True):
    reason: str


class Receipt(Struct, frozen=True, tag=True):
    pass


class Ask(Struct, frozen=True, tag=True):
    # The prompt's block keys from its start, whatever the reader already has. Only the two caches read them.
    keys: bytes
    # The hold that this pull takes over.
    hold_id: Name | None = None


class Find(Struct, frozen=True, tag=True):
    session_id: Name


class Found(Struct, frozen=True, tag=True):
    # Up to the end of the session's last turn. Empty for one that is not here.
    keys: bytes
    # The counts of keys at which its next turn may go on, ascending. There are several only for a model with a state.
    ends: Annotated[list[Annotated[int, Meta(ge=1, lt=2**31)]], Meta(max_length=16)]


class PackedTable(Struct, frozen=True):
    # Little-endian int32.
    pages: bytes
    first_entry: _Index
    position: _Index | None


class PageOffer(Struct, frozen=True, tag="Offer"):
    lease_id: Name
    lease_s: Annotated[float, Meta(gt=0, le=86_400)]
    # New at every start, so a restarted source is never read through an old mapping.
    epoch: Name
    end_token: _Index
    tables: dict[str, PackedTable]


class Renew(Struct, frozen=True, tag=True):
    pass


class Release(Struct, frozen=True, tag=True):
    drop: SessionTurn | None = None


class Check(Struct, frozen=True, tag=True):
    lease_id: Name


class Join(Struct, frozen=True, tag=True):
    lease_id: Name


class Watch(Struct, frozen=True, tag=True):
    pass


class RankCard(Struct, frozen=True):
    """How to reach one rank of a source."""

    # None is wherever the lender was reached.
    host: Name | None
    port: Port
    layout: Layout
    # What each transport needs, by its name.
    handles: dict[str, bytes]


class Ranks(Struct, frozen=True, tag=True):
    epoch: Name
    cards: list[RankCard]


class Selection(Struct, frozen=True):
    """Cells by name and not by address, so that a read cannot name a page that was not offered."""

    # Ascending little-endian int32 pairs: a shard's index in the source's layout, and a head.
    heads: bytes
    # Ascending little-endian int64. Each starts a run of `slot_count` slots within one kernel block.
    first_slots: bytes
    slot_count: Annotated[int, Meta(ge=1, lt=2**31)]


class Read(Struct, frozen=True, tag=True):
    """The bytes come run by run, and within a run in the order of the source's memory."""

    lease_id: Name
    selection: Selection
    transport: str = "tcp"


Message: TypeAlias = (
    Challenge
    | Hello
    | Welcome
    | Refusal
    | Receipt
    | Ask
    | Find
    | Found
    | PageOffer
    | Renew
    | Release
    | Check
    | Join
    | Watch
    | Ranks
    | Read
)
