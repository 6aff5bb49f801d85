"""One line of JSON for each attempt at a turn. It holds no prompt, session name or key."""

import sys
import time
from contextlib import suppress

import msgspec

from warmturn.gateway.apis import Usage
from warmturn.gateway.dialects.base import Legs


def log_turn(legs: Legs, outcome: str, first_byte_s: float | None, duration_s: float, usage: Usage) -> None:
    """Not through `logging`, which would cost more than routing the turn did."""
    route = legs.route
    entry = {
        "t_unix": round(time.time(), 3),
        "path": legs.api.path,
        "outcome": outcome,
        "turn": route.turn,
        "route": route.kind,
        "reason": route.reason,
        "worker": route.worker,
        "prefill_worker": route.prefill_worker,
        "source_worker": route.source,
        "pause_s": round(legs.pause_s, 4),
        "first_byte_s": first_byte_s and round(first_byte_s, 4),
        "duration_s": round(duration_s, 4),
        "usage": usage,
    }
    # A full disk must not fail the turn.
    with suppress(OSError):
        sys.stderr.write(msgspec.json.encode(entry).decode() + "\n")
