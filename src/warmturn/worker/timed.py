"""A runner that computes nothing, and takes as long as the cost model says."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import msgspec
import xxhash

from warmturn.cost.architecture.reader import architecture_of
from warmturn.cost.configs import offline_config
from warmturn.cost.lookup import find_timed_profile
from warmturn.cost.steps import decode_seconds, step_seconds
from warmturn.transfer.transports.modelled import ModelledMemory
from warmturn.wire.info import StepTimes
from warmturn.worker.overrun import ModelledTimes
from warmturn.worker.page_layout import ELEMENT_BYTES, PageLayout
from warmturn.worker.runner import LoadedModel, Sampled, Work
from warmturn.worker.settings import BLOCK_TOKENS, ModelSettings, WorkerSettings
from warmturn.worker.sizing import engine_limits
from warmturn.worker.tokenizer import ByteTokenizer

_ALPHABET = b"abcdefghijklmnopqrstuvwxyz     "
# A gap between steps that is shorter than this is the worker's own doing, and is made up for.
_LONGEST_GAP_S = 0.02


class TimedRunner:
    def __init__(self, times: StepTimes, makes_up_gaps: bool) -> None:
        self._times = times
        self._longest_gap_s = _LONGEST_GAP_S if makes_up_gaps else 0.0
        self._ended_s = 0.0
        self.modelled_s = 0.0

    def begin(self, batch: Sequence[Work]) -> Callable[[], list[Sampled]]:
        return partial(self.run, batch)

    def can_be_followed(self, batch: Sequence[Work]) -> bool:
        return False

    def run(self, batch: Sequence[Work]) -> list[Sampled]:
        repeats = batch[0].repeats
        now_s = time.monotonic()
        if repeats > 1:
            seconds = decode_seconds(self._times, len(batch), sum(work.first_position for work in batch), repeats)
        else:
            seconds = step_seconds(self._times, ((work.first_position, len(work.token_ids)) for work in batch))
        self.modelled_s += seconds
        is_short_gap = now_s - self._ended_s < self._longest_gap_s
        started_s = self._ended_s if is_short_gap else now_s
        self._ended_s = started_s + seconds
        answers = [_made_up_tokens(work) for work in batch if work.sampling]
        time.sleep(max(0.0, self._ended_s - time.monotonic()))
        return [answer[repeat] for repeat in range(repeats) for answer in answers]


def _made_up_tokens(work: Work) -> list[Sampled]:
    """Each a letter that follows from the last token and its position, so every route gives the same text."""
    banned = work.sampling.banned_ids if work.sampling else ()
    letters: Sequence[int] = _ALPHABET
    if banned:
        letters = [letter for letter in _ALPHABET if letter not in banned] or [0]
    token_id = int(work.token_ids[-1])
    tokens = []
    for position in range(work.end_position, work.end_position + work.repeats):
        token_id = letters[xxhash.xxh3_64_intdigest(token_id.to_bytes(4, "little"), seed=position) % len(letters)]
        tokens.append(Sampled(token_id, logprob=0.0))
    return tokens


def load_timed(model: ModelSettings, settings: WorkerSettings, engine_id: str) -> LoadedModel:
    architecture = architecture_of(offline_config(model.model_path), model.model_path)
    profile, dtype = find_timed_profile(model.hardware, model.model_path, model.dtype, model.link_gb_per_s)
    speed_up = model.speed_up or 1.0
    element_bytes = ELEMENT_BYTES[dtype]
    # With no bytes to lay out, a token is one head's key and value.
    head_dim = -(-architecture.kv_bytes_per_token(element_bytes) // (2 * element_bytes))
    layout = PageLayout(
        kv_heads=1, layers=1, block_tokens=BLOCK_TOKENS, head_dim=head_dim, dtype=dtype, state_bytes=profile.state_bytes
    )
    named = msgspec.structs.asdict(profile.step_times)
    times = StepTimes(**{name: value / speed_up if name.endswith("_s") else value for name, value in named.items()})
    limits = engine_limits(layout, model, settings, profile.cache_bytes, profile.max_step_tokens)
    link_bytes_per_s = speed_up * profile.link_bytes_per_s
    memory = ModelledMemory(
        layout.of_pool(limits.page_count),
        link_bytes_per_s=link_bytes_per_s,
        host_bytes_per_s=speed_up * profile.host_bytes_per_s,
    )
    hardware_name = f"timed model of an {profile.hardware}"
    if speed_up != 1:
        hardware_name += f", {speed_up:g} times faster"
    runner = TimedRunner(times, makes_up_gaps=speed_up > 1)
    return LoadedModel(
        engine_id=engine_id,
        runner=runner,
        layout=layout,
        memory=memory,
        tokenizer=ByteTokenizer(),
        vocab_size=architecture.vocab_size,
        context_tokens=architecture.context_tokens,
        limits=limits,
        fingerprint=xxhash.xxh3_128_digest(msgspec.json.encode(["timed", architecture, dtype])),
        estimated_step_times=times,
        hardware_name=hardware_name,
        placement=f"modelled GPU {settings.worker_index}",
        versions={},
        has_logits=False,
        max_repeats=max(1, round(speed_up)),
        modelled_times=ModelledTimes(steps_s=lambda: runner.modelled_s, link_bytes_per_s=link_bytes_per_s),
    )
