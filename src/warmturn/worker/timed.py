"""A runner that computes nothing, and takes as long as the cost model says an H100 would."""

import time
from collections.abc import Sequence

import msgspec
import xxhash

from warmturn.common.errors import UsageError
from warmturn.cost.hardware import H100, H100_MEMORY_BYTES, HOST_BYTES_PER_S, LINK_BYTES_PER_S
from warmturn.cost.shapes import bundled_configs, find_config, shape_of
from warmturn.cost.steps import estimate_step_times, step_seconds
from warmturn.transfer.transports.modelled import ModelledMemory
from warmturn.wire.info import StepTimes
from warmturn.worker.runner import GPU_STEP_TOKENS, LoadedModel, Sampled, Work, engine_limits, page_layout
from warmturn.worker.settings import ModelSettings, WorkerSettings
from warmturn.worker.tokenizer import ByteTokenizer

_ALPHABET = b"abcdefghijklmnopqrstuvwxyz     "
_USABLE_MEMORY_SHARE = 0.9


class TimedRunner:
    def __init__(self, times: StepTimes) -> None:
        self._times = times

    def run(self, batch: Sequence[Work]) -> list[Sampled]:
        time.sleep(step_seconds(self._times, ((work.first_position, len(work.token_ids)) for work in batch)))
        return [_made_up_token(work) for work in batch if work.sampling]


def _made_up_token(work: Work) -> Sampled:
    """A letter that follows from the last token and its position, so every route gives the same text."""
    draw = xxhash.xxh3_64_intdigest(work.token_ids[-1:].tobytes(), seed=work.end_position)
    banned = work.sampling.banned_ids if work.sampling else ()
    letters = [letter for letter in _ALPHABET if letter not in banned] if banned else _ALPHABET
    return Sampled(letters[draw % len(letters)] if letters else 0, logprob=0.0)


def load_timed(model: ModelSettings, settings: WorkerSettings, engine_id: str) -> LoadedModel:
    config = find_config(model.model_path)
    if config is None:
        raise UsageError(
            f"timed workers download nothing, and {model.model_path} is neither a folder nor a bundled shape "
            f"({', '.join(bundled_configs())})"
        )
    shape = shape_of(config, model.model_path)
    dtype = "bfloat16" if model.dtype == "auto" else model.dtype
    layout = page_layout(shape, dtype)
    weight_bytes = (shape.layer_parameters + 2 * shape.embedding_parameters) * layout.element_bytes
    spare_bytes = int(H100_MEMORY_BYTES * _USABLE_MEMORY_SHARE) - weight_bytes
    limits = engine_limits(layout, model, settings, spare_bytes, GPU_STEP_TOKENS)
    return LoadedModel(
        engine_id=engine_id,
        runner=TimedRunner(estimate_step_times(shape, H100, layout.element_bytes)),
        layout=layout,
        memory=ModelledMemory(layout.of_pool(limits.page_count), LINK_BYTES_PER_S, HOST_BYTES_PER_S),
        tokenizer=ByteTokenizer(),
        shape=shape,
        limits=limits,
        fingerprint=xxhash.xxh3_128_digest(msgspec.json.encode(["timed", shape, dtype])),
        dtype=dtype,
        hardware=H100,
        hardware_name=f"timed model of an {H100.name}",
        placement=f"modelled GPU {settings.worker_index}",
        versions={},
    )
