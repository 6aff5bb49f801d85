"""How servers describe themselves, at `/server_info`, `/v1/models` and `/workers`."""

from typing import Annotated

from msgspec import Meta, Struct

from warmturn.wire.kv import Load, PageCounts, PromptTokens

Seconds = Annotated[float, Meta(ge=0, le=1e6)]


class StepTimes(Struct, frozen=True, kw_only=True):
    """Coefficients of a forward pass's duration; `cost.steps` turns them into seconds."""

    fixed_s: Seconds
    # To read the weights that every token needs, and all the experts. Each token reaches this share of those.
    weights_s: Seconds
    experts_s: Seconds = 0.0
    expert_share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    per_token_s: Seconds
    per_sequence_s: Seconds = 0.0
    # For each pair of a new token and a token that it attends to, in a prefill.
    per_attended_pair_s: Seconds
    # For each cached token that the pass reads from memory.
    per_context_token_s: Seconds
    # The same two for attention that reads at most so many tokens: those in a window, or those that an index selects.
    window_tokens: Annotated[int, Meta(ge=0, le=2**40)] = 0
    per_window_pair_s: Seconds = 0.0
    per_window_token_s: Seconds = 0.0
    # Under data parallelism a sequence's attention, and this much for each of its tokens, fall to one of so many ranks.
    dp_size: Annotated[int, Meta(ge=1, le=4096)] = 1
    per_own_token_s: Seconds = 0.0
    # Under speculation a pass drafts and checks so many more tokens for each decode, and yields so many on average.
    draft_tokens: Annotated[int, Meta(ge=0, le=64)] = 0
    tokens_per_step: Annotated[float, Meta(ge=1, le=65)] = 1.0
    drafting_s: Seconds = 0.0
    # A pass with a prefill in it is launched piece by piece, and takes at least this.
    least_prefill_s: Seconds = 0.0
    # Outside any pass: to take a request in, and for each token of its prompt.
    request_s: Seconds = 0.0
    per_prompt_token_s: Seconds = 0.0
    # This share of the latter comes after the first token, where the answer repeats the prompt's ids.
    echo_share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    # For each token of a new prompt, what the engine's own loop spends on it, and so launches no pass.
    per_admitted_token_s: Seconds = 0.0
    # The next pass is scheduled and launched while this one runs, so a newcomer is too late for it.
    has_async_scheduling: bool = False


class WorkerProfile(Struct, frozen=True):
    """What stays the same while a worker lives."""

    engine: str
    model: str
    random_weights: bool
    dtype: str
    # Equal only where the same tokens give the same KV.
    fingerprint: str
    # The hardware in words, and which part of the machine this worker has: "cores 0-3" or "cuda:0".
    hardware: str
    placement: str
    vocab_size: int
    max_model_len: int
    block_tokens: int
    capacity_tokens: int
    kv_bytes_per_token: int
    estimated_step_times: StepTimes
    versions: dict[str, str]
    host_capacity_tokens: int = 0
    max_step_tokens: int | None = None
    # A hybrid model's recurrent state, in whole pages.
    state_bytes: int = 0


class KvEventSource(Struct, frozen=True):
    endpoint: str
    replay_endpoint: str | None
    topic: str
    # For ZeroMQ's PLAIN mechanism, under any user name. A built-in worker with a key demands it.
    password: str | None = None


class ServerInfo(Struct, frozen=True):
    profile: WorkerProfile
    engine_id: str
    pages: PageCounts
    load: Load
    # Payload bytes that this worker has pulled, by transport.
    pulled_bytes: dict[str, int]
    failed_pulls: int
    kv_events: KvEventSource | None
    prompt_tokens: PromptTokens | None = None
    host_pages: PageCounts | None = None


class LastFlush(Struct, frozen=True):
    """When a worker's cache was last emptied."""

    # Counted from its start.
    number: int
    age_s: float


_ENGINES_BY_OWNER: dict[str | None, str] = {"vllm": "vllm", "vllm-frontend-rs": "vllm", "sglang": "sglang"}


class ModelCard(Struct, frozen=True):
    id: str
    object: str = "model"
    created: int | None = 0
    owned_by: str | None = "warmturn"
    # The path that the model was loaded from.
    root: str | None = None
    # For a LoRA adapter, its base model.
    parent: str | None = None
    max_model_len: int | None = None
    warmturn: WorkerProfile | None = None
    # New at each start.
    warmturn_engine_id: str | None = None
    warmturn_last_flush: LastFlush | None = None

    @property
    def engine(self) -> str | None:
        if self.warmturn:
            return self.warmturn.engine
        return _ENGINES_BY_OWNER.get(self.owned_by)


class EngineVersion(Struct, frozen=True):
    """vLLM's `/version`, or that part of SGLang's `/server_info`."""

    version: str
    # SGLang's server in Rust has the same version as the one in Python.
    frontend: str | None = None


class ModelList(Struct, frozen=True):
    data: list[ModelCard]
    object: str = "list"
    # Its version, where a router of ours answers.
    warmturn_router: str | None = None


class WorkerEntry(Struct, frozen=True):
    """A worker as a router lists it at `/workers`."""

    name: str
    role: str
    url: str
    requests_in_flight: int
    profile: WorkerProfile | None
    # What `x-smg-target-worker` calls it, among its model's workers. None for one that only prefills.
    target_index: int | None = None
    # `up`, `draining` or `down`, and for the last why.
    state: str = "up"
    trouble: str | None = None
    # None until it has answered.
    model: str | None = None
    # While it drains: the conversations that it has yet to hand over, and those that it has.
    sessions_to_move: int = 0
    sessions_moved: int = 0


class WorkerList(Struct, frozen=True):
    workers: list[WorkerEntry]
