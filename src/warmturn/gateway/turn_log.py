"""The log's line for each attempt at a turn."""

import sys
import time
from contextlib import suppress

import msgspec

from warmturn.gateway.request_ids import current_request_id
from warmturn.wire.apis import Usage


class LogLine(msgspec.Struct, kw_only=True, gc=False):
    """It holds no prompt, session name or key. A turn that did not get past the gate has no route."""

    t_unix: float = msgspec.field(default_factory=lambda: round(time.time(), 3))
    request_id: str = msgspec.field(default_factory=current_request_id.get)
    path: str
    model: str
    team: str | None
    outcome: str
    turn: int
    route: str | None = None
    reason: str | None = None
    worker: str | None = None
    prefill_worker: str | None = None
    source_worker: str | None = None
    failed_worker: str | None = None
    waited_s: float
    retry_after_s: int | None = None
    pause_s: float = 0.0
    first_byte_s: float | None = None
    duration_s: float = 0.0
    usage: Usage = msgspec.field(default_factory=Usage)


def write_line(line: LogLine) -> None:
    """Not through `logging`, which would cost more than routing the turn."""
    # A full disk must not fail the turn.
    with suppress(OSError):
        sys.stderr.write(msgspec.json.encode(line).decode() + "\n")
