"""What the scheduler hands out to be done: steps, pulls from peers, and moves between its tiers."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmturn.common.chains import KeyChain
from warmturn.engine.pages import PageIds
from warmturn.engine.request import Request
from warmturn.wire.kv import Tier


@dataclass(frozen=True, slots=True)
class StatePages:
    """A recurrent state's way through a chunk. Each is its bytes, cut into pages that may lie anywhere."""

    # Empty at a prompt's start, where the state is all zeros. It is only read, unless it is `after` too.
    before: PageIds
    after: PageIds
    # It is also written to these, each when so many of the sequence's tokens have gone through it. They ascend.
    checkpoints: Sequence[tuple[int, PageIds]] = ()


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one request to compute in a step."""

    request: Request
    first_token: int
    token_count: int
    # The chunk reaches the last known token, so its logits give the next one.
    samples: bool
    state: StatePages | None = None


@dataclass(frozen=True, slots=True)
class Step:
    """One forward pass, decodes first. A step of decodes alone has the pages to run `repeats` times."""

    chunks: list[Chunk]
    repeats: int = 1


@dataclass(eq=False, slots=True)
class Fetch:
    """The blocks of `keys` from `first_block` on are wanted in `pages`, and the state after them in `state`."""

    request: Request
    keys: KeyChain
    first_block: int
    pages: PageIds
    state: PageIds
    # The tier that they come from, or None for a peer.
    tier: Tier | None = None
    # None until the copy has ended.
    arrived_blocks: int | None = None


@dataclass(frozen=True, eq=False, slots=True)
class TierMove:
    """Whole pages to copy, one for one, between the device and a lower tier."""

    target: Tier
    device_pages: PageIds
    host_pages: PageIds
    # The tier that `host_pages` are in.
    lower_tier: Tier = Tier.HOST
