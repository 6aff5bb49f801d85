"""What the router believes that each worker has of a prompt. A wrong belief costs time only."""

from msgspec import Struct

from warmturn.routing.conversation import Conversation
from warmturn.routing.model import Prompt, WorkerSpec
from warmturn.routing.prefix_index import PrefixIndex

# A turn is cold unless some worker has this share of its prompt.
WARM_SHARE = 0.5


class CacheLookup(Struct, frozen=True, gc=False):
    """Tokens of one prompt, by worker. A worker that has none may be left out."""

    # Computed, and on its device or in its host tier.
    ready: dict[str, int]
    # Of those, the ones that only its host tier has.
    on_host: dict[str, int]
    # Beyond those, the ones that it is computing for turns routed earlier. They cannot be pulled yet.
    pending: dict[str, int]
    # The whole of what its disk tier has, where that is more than is ready. It can never be pulled.
    on_disk: dict[str, int]
    # How many of its leading keys any worker has computed.
    known_keys: int

    def cached(self, worker: str) -> int:
        """Returns the tokens that a worker will have by the time that a turn routed now is computed."""
        return self.ready.get(worker, 0) + self.pending.get(worker, 0)

    def reusable(self, worker: str, source: str | None) -> int:
        """The longest of the worker's hits, which is the one that it loads."""
        return max(self.cached(worker), self.ready.get(source or worker, 0), self.on_disk.get(worker, 0))

    def is_worth_pulling(self, source: str, worker: str) -> bool:
        """Whether the source has more than the worker's memory, and no less than its disk."""
        tokens = self.ready.get(source, 0)
        return tokens > self.cached(worker) and tokens >= self.on_disk.get(worker, 0)

    def read_from_disk(self, worker: str, source: str | None) -> int:
        """Returns the tokens that a worker reads from its disk: all that its device lacks, if that hit is longest."""
        disk_tokens = self.on_disk.get(worker, 0)
        if disk_tokens <= max(self.cached(worker), self.ready.get(source or worker, 0)):
            return 0
        return disk_tokens - max(0, self.ready.get(worker, 0) - self.on_host.get(worker, 0))

    def is_cold(self, prompt: Prompt) -> bool:
        return max((0, *self.ready.values(), *self.on_disk.values())) < WARM_SHARE * prompt.tokens


class ExpectedHit(Struct, frozen=True, gc=False):
    """What a worker should have of a turn's prompt, by which of the indexes, and when it last used that."""

    worker: str
    tokens: int
    index: PrefixIndex
    used_at: int

    def note_outcome(self, is_hit: bool) -> None:
        if self.worker in self.index.workers:
            self.index.note_hit(self.worker, self.used_at, is_hit)


class Caches:
    def __init__(self) -> None:
        # The device and the host tier together.
        self._memory = PrefixIndex()
        # The device alone, for workers that have a larger host tier too.
        self._device = PrefixIndex()
        # Only for workers that have a disk tier.
        self._disk = PrefixIndex()
        # Prompts from when they are routed until their first token.
        self._pending = PrefixIndex()

    def reset(self, spec: WorkerSpec) -> None:
        """Starts to follow a worker whose cache is empty."""
        self.forget(spec.name)
        self.resize(spec)

    def resize(self, spec: WorkerSpec) -> None:
        self._memory.track(spec.name, spec.total_capacity_tokens)
        self._pending.track(spec.name, spec.total_capacity_tokens)
        if spec.host_capacity_tokens > spec.capacity_tokens:
            self._device.track(spec.name, spec.capacity_tokens)
        if spec.disk_capacity_tokens:
            self._disk.track(spec.name, spec.disk_capacity_tokens)

    def forget(self, worker: str) -> None:
        for index in (self._memory, self._device, self._disk, self._pending):
            index.forget(worker)

    def forget_before(self, worker: str, conversations: list[str]) -> None:
        """Forgets all that the worker last used before the earliest of these, or everything if there are none."""
        for index in (self._memory, self._device, self._disk):
            if worker in index.workers:
                index.forget_before(worker, conversations)

    def look_up(self, prompt: Prompt, conversation: Conversation) -> CacheLookup:
        matches = self._memory.matches(prompt)
        ready = _tokens_by_worker(prompt, matches)
        on_host = {}
        if self._device.workers:
            on_device = _tokens_by_worker(prompt, self._device.matches(prompt))
            for worker, tokens in ready.items() - on_device.items():
                if worker in self._device.workers:
                    on_host[worker] = max(0, tokens - on_device.get(worker, 0))
        if home := conversation.home:
            indexed_keys = max((key_count for key_count, holders in matches if home in holders), default=0)
            ready[home] = conversation.cached_at_home(prompt, indexed_keys)
        pending = {}
        for worker, tokens in _tokens_by_worker(prompt, self._pending.matches(prompt)).items():
            if tokens > ready.get(worker, 0):
                pending[worker] = tokens - ready.get(worker, 0)
        known_keys = matches[-1][0] if matches else 0
        on_disk = {}
        if self._disk.workers and (disk_matches := self._disk.matches(prompt)):
            known_keys = max(known_keys, disk_matches[-1][0])
            for worker, tokens in _tokens_by_worker(prompt, disk_matches).items() - ready.items():
                if tokens > ready.get(worker, 0):
                    on_disk[worker] = tokens
        return CacheLookup(ready, on_host, pending, on_disk, known_keys)

    def add_pending(self, worker: str, prompt: Prompt, conversation: str) -> None:
        self._pending.add(worker, prompt, conversation)

    def remove_pending(self, worker: str, conversation: str) -> None:
        if worker in self._pending.workers:
            self._pending.drop(worker, conversation)

    def add(self, worker: str, prompt: Prompt, conversation: str | None = None, is_rewrite: bool = False) -> None:
        self._memory.add(worker, prompt, conversation, is_rewrite)
        if worker in self._device.workers:
            self._device.add(worker, prompt, conversation, is_rewrite)
        if worker in self._disk.workers:
            self._disk.add(worker, prompt, conversation)

    def drop(self, worker: str, conversation: str) -> None:
        for index in (self._memory, self._device):
            if worker in index.workers:
                index.drop(worker, conversation)

    def last_prompt(self, worker: str, conversation: str) -> Prompt | None:
        """Returns a conversation's last prompt, or None unless the worker is believed to have all of it."""
        return self._memory.last_prompt(worker, conversation)

    def expected_hit(self, worker: str, tokens: int, prompt: Prompt, is_on_disk: bool) -> ExpectedHit | None:
        index = self._disk if is_on_disk else self._memory
        used_at = index.last_use(worker, prompt)
        return None if used_at is None else ExpectedHit(worker, tokens, index, used_at)


def _tokens_by_worker(prompt: Prompt, matches: list[tuple[int, set[str]]]) -> dict[str, int]:
    tokens: dict[str, int] = {}
    for key_count, holders in matches:
        tokens.update(dict.fromkeys(holders, prompt.tokens_in(key_count)))
    return tokens
