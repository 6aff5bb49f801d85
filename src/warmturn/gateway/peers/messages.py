"""What routers tell each other, and how each proves that it has the admin key without showing it.

Fields that a router does not know are ignored, so that two versions can run side by side in a rollout.
"""

import hmac
from typing import Literal

import msgspec
from msgspec import Struct

from warmturn.routing.adoption import Standing
from warmturn.routing.load import SharedLoad
from warmturn.routing.peer_gates import GateShare

REPORT_PATH = "/peers/v1/report"


class Question(Struct, frozen=True, kw_only=True):
    nonce: bytes
    # Any other router tells only its id. So whoever has taken over a router's address gains nothing by passing this on.
    router_id: str | None
    # The number of the last journal entry that the asker has had.
    after: int = 0
    is_catching_up: bool = False
    # In place of a report: does it know this stored response?
    response_id: str | None = None


class JournalEntry(Struct, frozen=True, kw_only=True, gc=False):
    """A conversation's latest turn. It has digests of the prompt, and no text."""

    model: str
    standing: Standing
    keys: bytes
    # By URL and rank.
    worker: str
    prefill_worker: str | None


class Report(Struct, frozen=True, kw_only=True):
    router_id: str
    takes_turns: bool = False
    # Those of which it has a worker up.
    models: frozenset[str] = frozenset()
    # Every model that it has heard of, and how many seconds ago. No other may answer for one of these.
    seen_models: dict[str, float] = {}
    # What this router alone has put on each worker, by its URL and rank, and on each model's gate.
    loads: dict[str, SharedLoad] = {}
    shares: dict[str, GateShare] = {}
    # The oldest first, each with its age in seconds. `has_more` follow the one numbered `through`.
    entries: list[tuple[float, JournalEntry]] = []
    through: int = 0
    has_more: bool = False
    knows_response: bool = False


encode = msgspec.msgpack.encode


class Signer:
    def __init__(self, admin_key: str) -> None:
        self._key = admin_key.encode()

    def sign(self, purpose: Literal["question", "report", "turn"], content: bytes) -> str:
        return hmac.digest(self._key, f"warmturn peer {purpose}\n".encode() + content, "sha256").hex()


def is_same(offered: str, signature: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="surrogateescape"), signature.encode())
